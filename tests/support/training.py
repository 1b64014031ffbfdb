"""Train a case through a pipeline and through the plain loop, and compare every tensor by name."""

import functools
from typing import NamedTuple

import pytest
import torch

import stagewise
from support.cases import CASES, ROWS
from support.plain import SharedTable, Tied, sgd, train_plainly, whole_model
from support.ranks import on_ranks

MODES = {
    "off": {},
    "reentrant": {"activation_checkpoint_interval": 1},
    "non-reentrant": {"activation_checkpoint_interval": 1, "use_reentrant": False},
}


class Trained(NamedTuple):
    """One rank's results after training."""

    losses: list[float]
    held: dict[str, torch.Tensor]
    full_state: dict[str, torch.Tensor] | None


def check_case(case, stages, pipeline=None, module=None, *, replicas=None, micro_batches=4, steps=2, config=None):
    """Fail unless the pipeline learns what the plain loop does. Return each rank's `Trained`.

    `case` is a name in CASES, or a function that can be pickled and returns a `Case`. `pipeline` is the
    config's section, `config` more top-level keys, and `module` more arguments for PipelineModule.
    """
    __tracebackhide__ = True
    want, want_losses, replicas, rounding = _reference(case, replicas, micro_batches, steps)
    arguments = case, stages, pipeline, module, replicas, micro_batches, steps, config
    ranks = on_ranks(stages * replicas, _train, *arguments)
    assert_same(ranks[0].full_state, want, rounding=rounding)
    assert {name for rank in ranks for name in rank.held} == set(want), "some tensor is on no rank"
    for rank in ranks:
        # Copies of a tensor must be identical, even where they only approach the plain loop's.
        assert_same(rank.held, {name: ranks[0].full_state[name] for name in rank.held})
        assert rank.losses == ranks[0].losses, "the ranks report different losses"
    assert ranks[0].losses == pytest.approx(want_losses, rel=1e-5), f"{ranks[0].losses} is not {want_losses}"
    return ranks


def assert_same(got, want, *, rounding=False):
    """Assert that two dicts of tensors have the same names and, unless `rounding`, the same bits."""
    __tracebackhide__ = True
    torch.testing.assert_close(dict(got), dict(want), rtol=1e-5 if rounding else 0, atol=1e-6 if rounding else 0)


def make_engine(layers, stages, loss_fn, pipeline=None, module=None, *, micro_batches=4, config=None, **arguments):
    """On a rank, build an engine with a uniform partition, `sgd` and no clipping. `arguments` go to `initialize`."""
    layers = [
        stagewise.TiedLayerSpec(layer.key, SharedTable, layer.weight, forward_fn=layer.forward_fn)
        if isinstance(layer, Tied)
        else layer
        for layer in layers
    ]
    module = {"partition_method": "uniform"} | (module or {})
    if shards := module.pop("shards", None):
        replicas = torch.distributed.get_world_size() // stages // shards
        module["topology"] = stagewise.PipeModelDataParallelTopology(stages, shards, replicas)
    model = stagewise.PipelineModule(layers, num_stages=stages, loss_fn=loss_fn, **module)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 0.0,
        "pipeline": pipeline or {},
    } | (config or {})
    return stagewise.initialize(model=model, config=config, **{"optimizer": sgd} | arguments)[0]


def own_share(engine, batches):
    """Return an iterator over this replica's micro-batches."""
    return iter(batches[engine.grid.get_data_parallel_id() :: engine.grid.get_data_parallel_world_size()])


def held_state(engine):
    """Return a copy of this rank's tensors, under the whole model's names."""
    state = engine.module.state_dict()
    return {name: tensor.clone() for name, tensor in state.items() if not name.startswith("tied_modules.")}


def build(case, count):
    """Return the `Case` and `count` micro-batches, the same in every process."""
    torch.manual_seed(0)
    made = CASES[case]() if isinstance(case, str) else case()
    return made, [made.batch(index) for index in range(count)]


@functools.cache
def _reference(*arguments):
    return on_ranks(1, _train_reference, *arguments)[0]  # on a rank, for the same thread count


def _train_reference(case, replicas, micro_batches, steps):
    replicas = replicas or build(case, 0)[0].replicas
    made, batches = build(case, steps * micro_batches * replicas)
    start = {name: tensor.clone() for name, tensor in whole_model(made.layers).state_dict().items()}
    state, losses = train_plainly(
        made.layers, made.loss_fn, batches, micro_batches * replicas, clipping=made.clipping, replicas=replicas
    )
    assert any(not torch.equal(start[name], state[name]) for name in start), "the case learns nothing"
    return state, losses, replicas, made.rounding or replicas > 1


def _train(case, stages, pipeline, module, replicas, micro_batches, steps, config):
    made, batches = build(case, steps * micro_batches * replicas)
    if (module or {}).get("partition_method") == "auto":
        module = {"example": batches[0]} | module
    config = {"gradient_clipping": made.clipping} | (config or {})
    engine = make_engine(
        made.layers, stages, made.loss_fn, pipeline, module, micro_batches=micro_batches, config=config
    )
    data = own_share(engine, batches)
    losses = [float(engine.train_batch(data)) for _ in range(steps)]
    return Trained(losses, held_state(engine), engine.full_state_dict())
