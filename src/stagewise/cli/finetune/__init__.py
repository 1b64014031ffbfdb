"""`stagewise finetune`: fine-tune a language model with no script."""

import argparse
import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stagewise.cli import arguments as kinds
from stagewise.cli.arguments import UsageError
from stagewise.cli.finetune import first_format
from stagewise.cli.finetune.files import TOKENS
from stagewise.cli.finetune.options import add_arguments as add_arguments
from stagewise.cli.finetune.options import resolve
from stagewise.cli.finetune.records import read_records
from stagewise.cli.finetune.sources import files_of
from stagewise.cli.launch import launch
from stagewise.utils.text import counted, listed

SUMMARY = "Fine-tune a causal language model on text, examples or chats."
_STOP_SECONDS = 600  # after a signal, in which the ranks finish their step and save


def execute(options: argparse.Namespace) -> int:
    kinds.require_extra("transformers")
    resolve(options)
    kinds.require_extra(
        *["peft"] * bool(options.lora), *["bitsandbytes"] * bool(options.quantize), *options.report_to or ()
    )
    if options.batch and options.batch % (rows := (options.micro_batch or 1) * options.replicas):
        raise UsageError(f"--batch must be a multiple of --micro-batch × --replicas, which is {rows}.")
    if not first_format.holds_run(options.out):  # such a run read its data by older rules
        _check_data(options.data)
    if options.eval_data is not None:
        if not options.eval_data.is_file():  # of a folder, the train split would be read
            raise UsageError(f"--eval-data must name a file, but '{options.eval_data}' is none.")
        _check_data(options.eval_data)
    from stagewise.cli.finetune.job import prepare
    from stagewise.cli.finetune.merging import merge

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_STOP_SECONDS))
    try:
        with _locked(options.out, options.out / TOKENS):
            job = prepare(options)
            program = ["-P", "-m", "stagewise.cli.finetune.training", str(options.out)]
            if (code := launch(program, options.stages * options.replicas)) == 0 and job.merge:
                merge(job)
            return code
    except OSError as error:
        raise UsageError(f"'{error.filename or options.out}' cannot be written: {error.strerror}.") from None


def _check_data(data: Path) -> None:
    """Read all the data, so that an invalid line is reported before any slow step."""
    if data.exists() and not (data.is_file() or data.is_dir()):
        raise UsageError(f"'{data}' must be a file or a folder, since it is read more than once.")
    if (files := files_of(data)) != [data]:
        print(f"{data}: reading {counted(len(files), 'file')}, {listed(path.name for path in files)}.", flush=True)
    if not sum(record.is_example or bool(record.text.strip()) for record in read_records(data)):
        raise UsageError(f"'{data}' holds no text.")


@contextlib.contextmanager
def _locked(folder: Path, scratch: Path) -> Iterator[None]:
    """Lock the output folder, since a second command would overwrite the tokens of a running one."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another stagewise finetune is at work in '{folder}'.") from None
        except OSError:  # some network file systems lock no folders
            pass
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
