"""`stagewise finetune`: fine-tune a language model with no script."""

import argparse
import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stagewise.cli import arguments as kinds
from stagewise.cli.arguments import UsageError, positive_integer
from stagewise.cli.finetune import first_format
from stagewise.cli.finetune.files import TOKENS
from stagewise.cli.finetune.records import read_records
from stagewise.cli.finetune.sources import files_of
from stagewise.cli.launch import launch
from stagewise.utils.text import counted, listed

SUMMARY = "Fine-tune a causal language model on text, examples or chats."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("data", type=Path, metavar="DATA", help="a text, JSON, JSONL, CSV, TSV or Parquet file, folder or hub name")
    add("--stages", type=positive_integer, required=True, metavar="N")
    add("--out", type=Path, required=True, metavar="DIR", help="for the result; the same command resumes from it")
    add("--replicas", type=positive_integer, default=1, metavar="N", help="copies of the pipeline (1)")
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--steps", type=positive_integer, metavar="N")
    duration.add_argument("--epochs", type=kinds.positive_number, metavar="X", help="passes over the data (1)")
    add("--lora", type=positive_integer, metavar="RANK", help="train adapters on all linear layers, and nothing else")
    add("--memory", type=kinds.size, metavar="SIZE", help="the budget of each rank (90%% of what is free)")
    add("--quantize", choices=kinds.QUANTIZATIONS, help="the frozen weights, with bitsandbytes; needs --lora")
    add("--offload", action="store_true", help="use host memory where that is faster (only if nothing else fits)")
    add("--lr", "--learning-rate", type=kinds.positive_number, metavar="X", help="peak LR (5e-5; with --lora 3e-4)")
    add("--warmup", type=kinds.whole_number, metavar="STEPS", help="(5%% of the steps, at most 100)")
    add("--weight-decay", type=kinds.number, default=0.0, metavar="X", help="(0)")
    add("--batch", "--batch-size", type=positive_integer, metavar="ROWS", help="per step (8 micro-batches a replica)")
    add("--micro-batch", type=positive_integer, metavar="ROWS", help="(chosen for each step, to balance their cost)")
    add("--length", type=positive_integer, metavar="TOKENS", help="row length (512 for text, 2048 for records)")
    add("--pack", action="store_true", help="put several records into a row, in place of padding")
    add("--validation", type=kinds.whole_number, metavar="ROWS", help="validation rows (5%%, at most 32)")
    add("--save-every", type=positive_integer, metavar="STEPS", help="(a quarter of the steps, at most 200)")
    add("--dtype", type=kinds.dtype_name, help="(bfloat16 on a GPU that has it, else float32)")
    add("--seed", type=kinds.whole_number, default=0, metavar="N", help="(0)")


def execute(options: argparse.Namespace) -> int:
    kinds.require_extra("transformers", *["peft"] * bool(options.lora), *["bitsandbytes"] * bool(options.quantize))
    if options.batch and options.batch % (rows := (options.micro_batch or 1) * options.replicas):
        raise UsageError(f"--batch must be a multiple of --micro-batch × --replicas, which is {rows}.")
    if not first_format.holds_run(options.out):  # such a run read its data by older rules
        _check_data(options.data)
    from stagewise.cli.finetune.job import prepare

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with _locked(options.out, options.out / TOKENS):
            prepare(options)
            program = ["-P", "-m", "stagewise.cli.finetune.training", str(options.out)]
            return launch(program, options.stages * options.replicas)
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
