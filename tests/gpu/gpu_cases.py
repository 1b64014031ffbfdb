"""Train a case of `support.cases` on GPUs, through a pipeline and through the plain loop."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.gpus import on_gpus
from support.plain import train_plainly, whole_model
from support.training import Trained, assert_same, build, held_state, make_engine, own_share
from torch.utils._pytree import tree_map_only

STEPS, PER_STEP = 2, 8
ZERO = {"zero_optimization": {"stage": 1}}
PLACEMENTS = {"1f1b": "line", "gpipe": "line", "zb-h1": "line", "interleaved": "loop"}
PLACEMENTS |= {"zb-v": "v", "v-half": "v", "dualpipev": "v"}


def to_gpu(value):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, value)


def to_cpu(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def assert_on_gpu(engine):
    device = torch.device("cuda", torch.cuda.current_device())
    assert engine.device == device
    assert all(parameter.device == device for parameter in engine.module.parameters())


def gpu_engine(case, stages, pipeline=None, module=None, config=None, **arguments):
    """On a rank, build an engine with its schedule's placement and `PER_STEP` micro-batches over all replicas."""
    module = {"placement": PLACEMENTS[(pipeline or {}).get("schedule", "1f1b")]} | (module or {})
    replicas = dist.get_world_size() // stages // module.get("shards", 1)
    arguments |= {
        "micro_batches": PER_STEP // replicas,
        "config": {"gradient_clipping": case.clipping} | (config or {}),
    }
    engine = make_engine(case.layers, stages, case.loss_fn, pipeline, module, **arguments)
    assert_on_gpu(engine)
    return engine


def check_on_gpus(case, stages, pipeline=None, module=None, config=None, *, replicas=1, **where):
    """Fail unless the pipeline learns what the plain loop does on one GPU. `where` goes to `on_gpus`."""
    __tracebackhide__ = True
    shards = (module or {}).get("shards", 1)
    want, want_losses, rounding = plainly(case, replicas)
    ranks = on_gpus(stages * replicas * shards, _train, case, stages, pipeline, module, config, **where)
    assert_same(ranks[0].full_state, want, rounding=rounding or replicas * shards > 1)
    assert ranks[0].losses == pytest.approx(want_losses, rel=1e-5)
    for rank in ranks:
        # Copies of a tensor must be identical, even where they only approach the plain loop's.
        assert_same(rank.held, {name: ranks[0].full_state[name] for name in rank.held})
        assert rank.losses == ranks[0].losses, "the ranks report different losses"


@functools.cache
def plainly(case, replicas=1):
    """Return the plain loop's state, its losses, and whether a pipeline's may differ by rounding."""
    return on_gpus(1, _train_plainly, case, replicas)[0]


def _train_plainly(case, replicas):
    made, batches = build(case, STEPS * PER_STEP)
    start = {name: tensor.clone() for name, tensor in whole_model(made.layers).cuda().state_dict().items()}
    options = {"clipping": made.clipping, "replicas": replicas}
    state, losses = train_plainly(made.layers, made.loss_fn, to_gpu(batches), PER_STEP, **options)
    assert any(not torch.equal(start[name], state[name]) for name in start), "the case learns nothing"
    return to_cpu(state), losses, made.rounding


def _train(case, stages, pipeline, module, config):
    made, batches = build(case, STEPS * PER_STEP)
    module = {"example": batches[0]} | (module or {})
    engine = gpu_engine(made, stages, pipeline, module, config)
    data = own_share(engine, batches)
    losses = [float(engine.train_batch(data)) for _ in range(STEPS)]
    trained = Trained(losses, {} if "shards" in module else to_cpu(held_state(engine)), engine.full_state_dict())
    engine.destroy()
    return trained
