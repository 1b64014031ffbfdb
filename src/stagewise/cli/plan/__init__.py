"""`stagewise plan`: show a model's plan before there is a cluster to run it."""

import argparse
import dataclasses
import os
import sys

from stagewise.cli import arguments as kinds
from stagewise.cli.arguments import UsageError, positive_integer
from stagewise.cli.plan.charts import Charts
from stagewise.cli.plan.devices import GPUS, Devices, gpu_names
from stagewise.cli.plan.needs import Needs
from stagewise.cli.plan.page import render_page
from stagewise.cli.plan.preview import Previewer
from stagewise.cli.plan.profiler import ModelProfiler, PlanOptions
from stagewise.cli.targets import names_function
from stagewise.utils.text import counted

SUMMARY = "Show the split points, schedule, recomputation, memory and bubble of a model's plan, in one process."
MOST_PASSES = 2**16  # stages × micro-batches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder with a config.json, or FILE.py:FUNCTION")
    add("--stages", type=positive_integer, metavar="N", help="(the fewest that fit --memory or --gpu)")
    add("--memory", type=kinds.sizes, metavar="SIZE[,...]", help="the budget of each rank, or of each stage (none)")
    add("--gpu", type=gpu_names, metavar="NAME[,...]", help=f"sets the budget and the speeds: {', '.join(GPUS)}")
    add("--offload", action="store_true", help="let the plan use host memory")
    add("--host-memory", type=kinds.size, metavar="SIZE", help="the most that each rank may offload (no limit)")
    add("--html", type=kinds.writable_file, metavar="FILE", help="write the plan as a page")
    add("--svg", type=kinds.writable_file, metavar="FILE", help="write its timeline as a picture")
    add("--length", type=positive_integer, default=1024, metavar="TOKENS", help="language model row length (1024)")
    add("--micro-batch", type=positive_integer, default=1, metavar="ROWS", help="rows, for a language model (1)")
    add("--micro-batches", type=positive_integer, metavar="N", help="micro-batches per step (4 × the stages)")
    add("--dtype", type=kinds.dtype_name, help="(the model's own)")
    add("--lora", type=positive_integer, metavar="RANK", help="adapters on all linear layers")
    add("--quantize", choices=kinds.QUANTIZATIONS, help="the frozen weights, with bitsandbytes; needs --lora")
    add("--method", choices=["measure", "count"], help="(measure a small model on the CPU, and count a large one)")
    add("--tflops", type=kinds.positive_number, metavar="X", help="device speed for --method count (400)")
    add("--link", type=kinds.positive_number, metavar="GB/s", help="bandwidth between two stages (25)")


def execute(options: argparse.Namespace) -> int:
    devices = Devices.of(options)
    stages = devices.stages or 1
    if options.host_memory and not options.offload:
        raise UsageError("--host-memory limits what is offloaded. Add --offload.")
    if options.offload and not devices.budgets:
        raise UsageError("--offload moves what does not fit. Add --memory or --gpu.")
    if options.gpu and options.method == "measure":
        raise UsageError("--method measure times this machine, so it takes no --gpu. Give --memory instead.")
    options.method = "count" if options.gpu else options.method
    if stages * (options.micro_batches or 4 * stages) > MOST_PASSES:
        raise UsageError(f"--stages × --micro-batches is over the limit of {MOST_PASSES:,}.")
    if not names_function(options.model):
        kinds.require_extra("transformers", *["peft"] * bool(options.lora))
    if options.method != "measure":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):  # this process joins no job
        os.environ.pop(name, None)
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(PlanOptions)}
    profiler = ModelProfiler(PlanOptions(**given), devices)
    previewer = Previewer(profiler, options.micro_batches, options.offload)
    needs = None if devices.stages else Needs(previewer)
    stages = needs.fewest if needs else stages
    shown = previewer.preview(_title(options, stages, profiler), stages)
    print(shown, *([needs.describe(shown.plan)] if needs else []), sep="\n", flush=True)
    for path, render in ((options.html, render_page), (options.svg, lambda shown: Charts(shown).timeline())):
        try:
            if path is not None:
                path.write_text(render(shown), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"'{path}' cannot be written: {error.strerror}.") from None
    return 0


def _title(options: argparse.Namespace, stages: int, profiler: ModelProfiler) -> str:
    gpus = f" of {', '.join(options.gpu)}" if options.gpu else ""
    parts = [f"{options.model} on {counted(stages, 'stage')}{gpus}"]
    if not names_function(options.model):
        parts.append(f"{counted(options.micro_batch, 'row')} of {options.length} tokens")
    parts += filter(None, (profiler.dtype, profiler.quantize))
    if options.lora:
        parts.append(f"LoRA of rank {options.lora}")
    return ", ".join(parts)
