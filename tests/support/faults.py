"""Make a rank die or freeze in the middle of training."""

import contextlib
import os
import signal
import time

import torch.distributed as dist

import stagewise


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    # When the shell that started the tests exits, the kernel wakes the stopped members of their process group.
    os.setsid()
    os.kill(os.getpid(), signal.SIGSTOP)


@contextlib.contextmanager
def ending_a_frozen_rank(victim, act):
    """Once training fails, a survivor kills the victim if it froze, as a launcher would."""
    ids = [None] * dist.get_world_size()
    dist.all_gather_object(ids, os.getpid())
    try:
        yield
    except stagewise.PipelineError:
        if act is freeze and dist.get_rank() == (victim + 1) % len(ids):
            time.sleep(1)
            os.kill(ids[victim], signal.SIGKILL)
        raise
