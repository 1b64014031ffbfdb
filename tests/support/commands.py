"""Run the `stagewise` command as a user does."""

import contextlib
import os
import subprocess
import sys


@contextlib.contextmanager
def started(folder, *arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")}
    command = [sys.executable, "-m", "stagewise", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=folder, env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables, text=True, **pipes
    ) as job:
        try:
            yield job
        finally:
            job.terminate()


def stagewise(folder, *arguments, **variables):
    with started(folder, *arguments, **variables) as job:
        out, err = job.communicate(timeout=200)
        return job.returncode, out, err
