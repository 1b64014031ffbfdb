"""The trainers in the race. A name such as "deepspeed uniform recompute" is a function here and its arguments."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stagewise

RECOMPUTING = {"activation_checkpoint_interval": 1, "use_reentrant": False}


class Contender(NamedTuple):
    step: Callable[[], Any]
    part: torch.nn.Module  # this rank's
    plan: Any = None


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0.0)


def single(work):
    """Both ranks train the whole model at once, so the cores are as busy as in a pipeline."""
    model = torch.nn.Sequential(*work.layers)
    optimizer = adam(model.parameters())

    def step():
        for inputs, labels in work.batches:
            (work.loss_fn(model(inputs), labels) / len(work.batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Contender(step, model)


def engine_step(package, work, pipeline, **module_arguments):
    module = package.PipelineModule(work.layers, num_stages=2, loss_fn=work.loss_fn, **module_arguments)
    config = {
        "train_micro_batch_size_per_gpu": len(work.batches[0][0]),
        "gradient_clipping": 0.0,
        "gradient_accumulation_steps": len(work.batches),
        "steps_per_print": 10**9,
        "pipeline": pipeline,
    }
    engine, *_ = package.initialize(model=module, optimizer=adam, config=config)
    batches = itertools.cycle(work.batches)
    return Contender(lambda: engine.train_batch(batches), engine.module, getattr(engine, "plan", None))


def deepspeed(work, partition, recompute=None):
    import deepspeed as package

    package.init_distributed(dist_backend="gloo")
    return engine_step(package, work, RECOMPUTING if recompute else {}, partition_method=partition)


def unplanned(work, partition, recompute=None):
    """Stagewise with DeepSpeed's cut and checkpointing."""
    return engine_step(stagewise, work, RECOMPUTING if recompute else {}, partition_method=partition)


def planned(work, budget):
    pipeline = {} if budget == "free" else {"memory_budget": int(budget)}
    return engine_step(stagewise, work, pipeline, partition_method="auto", example=work.batches[0])


def torch_pipelining(work, schedule, recompute=None):
    rank = torch.distributed.get_rank()
    cuts = [0, *([work.hand_cut] if schedule == "1f1b" else work.hand_cut_v), len(work.layers)]
    count = len(cuts) - 1
    mine = [rank] if schedule == "1f1b" else [rank, 3 - rank]
    wrap = checkpoint_wrapper if recompute else lambda layer: layer
    chunks = [torch.nn.Sequential(*map(wrap, work.layers[cuts[i] : cuts[i + 1]])) for i in mine]
    stages = [pipelining.PipelineStage(c, i, count, torch.device("cpu")) for c, i in zip(chunks, mine, strict=True)]
    if schedule == "1f1b":
        runner = pipelining.Schedule1F1B(stages[0], len(work.batches), loss_fn=work.loss_fn)
    else:
        runner = pipelining.ScheduleDualPipeV(stages, len(work.batches), loss_fn=work.loss_fn)
    optimizer = adam([p for chunk in chunks for p in chunk.parameters()])
    inputs, labels = map(torch.cat, zip(*work.batches, strict=True))

    def step():
        runner.step(
            *([inputs] if 0 in mine else []), target=labels if count - 1 in mine else None, return_outputs=False
        )
        optimizer.step()
        optimizer.zero_grad()

    return Contender(step, torch.nn.ModuleList(chunks))


def build(contender, make_workload):
    torch.manual_seed(0)
    kind, *arguments = contender.split()
    makers = {
        "single": single,
        "deepspeed": deepspeed,
        "torch": torch_pipelining,
        "unplanned": unplanned,
        "stagewise": planned,
    }
    work = make_workload()
    step, part, plan = makers[kind](work, *arguments)
    own = {id(parameter) for parameter in part.parameters()}
    return step, {name: p for name, p in torch.nn.Sequential(*work.layers).named_parameters() if id(p) in own}, plan
