"""A plan that offloads learns what the plain loop does, and each of its waits is needed."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu_cases import PER_STEP, STEPS, ZERO, plainly, to_cpu, to_gpu
from support.cases import CASES, Case
from support.gpus import needs_simulator, on_fresh_gpus, on_gpus
from support.plain import forward, sgd, train_plainly, whole_model
from support.training import assert_same, build, make_engine, own_share
from torch import nn

import stagewise
from stagewise.plan.actions import Block, Method
from stagewise.plan.balance import uniform
from stagewise.plan.costs import UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Plan
from stagewise.plan.planner.variants import Variant
from stagewise.plan.traffic import add_traffic
from stagewise.runtime.offloading.link import HostLink

ACTIVATIONS, OPTIMIZER, EVERYTHING = ("activations",), ("optimizer",), ("activations", "optimizer", "weights")
BF16 = {"bf16": {"enabled": True}}


def plan_for(layers, stages, offload, count=PER_STEP, method=None, overlaps=True):
    """Offload all that these kinds allow, with two groups of micro-batches and as many chunks as there can be."""
    variant = Variant(Layout(stages), "gpipe")
    if "weights" in offload:
        variant = Variant(Layout(stages, "loop", layers // stages), "", group=count // 2, overlaps=overlaps)
    layout, bounds = variant.layout, uniform(layers, variant.layout.chunks)

    def with_blocks(action):
        own = range(bounds[action.chunk], bounds[action.chunk + 1]) if method and action.kind == "forward" else ()
        return action._replace(blocks=tuple(Block(at, at + 1, method, ("addmm",)) for at in own))

    order = [tuple(map(with_blocks, program)) for program in variant.computations(count, offload)]
    return Plan(layout, bounds, "by hand", count, add_traffic(order, layout, UnitCosts()), offload=offload)


def engine_for(made, stages, offload, config=None, optimizer=None, **options):
    count = PER_STEP * stages // dist.get_world_size()
    pipeline = {"plan": plan_for(len(made.layers), stages, offload, count, **options)} if offload else {}
    module = {"partition_method": "auto"} if offload else {}
    arguments = {"micro_batches": count, "config": {"gradient_clipping": made.clipping} | (config or {})}
    arguments |= {"optimizer": optimizer} if optimizer else {}
    return make_engine(made.layers, stages, made.loss_fn, pipeline, module, **arguments)


def train(case, stages, offload, config=None, options=None):
    made, batches = build(case, STEPS * PER_STEP)
    engine = engine_for(made, stages, offload, config, **options or {})
    data = own_share(engine, batches)
    losses = [float(engine.train_batch(data)) for _ in range(STEPS)]
    state = engine.full_state_dict()
    engine.destroy()
    return state, losses


def check(case, stages, offload, config=None, replicas=1, **options):
    __tracebackhide__ = True
    want, want_losses, rounding = plainly(case, replicas)
    state, losses = on_gpus(stages * replicas, train, case, stages, offload, config, options)[0]
    # The host's kernels round differently from a GPU's.
    assert_same(state, want, rounding=rounding or replicas > 1 or "optimizer" in offload)
    assert losses == pytest.approx(want_losses, rel=1e-5)


@pytest.mark.parametrize("case", [name for name in CASES if name != "table_made_in_a_layer"])  # which is on the CPU
def test_every_case_with_everything_offloaded(case):
    check(case, 1, EVERYTHING, method=[None, Method.FULL, Method.CHEAP][len(case) % 3])


@pytest.mark.parametrize("method", [None, Method.FULL, Method.CHEAP])
def test_offloaded_activations_give_the_same_bits(method):
    check("large_activations", 2, ACTIVATIONS, method=method)


@pytest.mark.parametrize("overlaps", [False, True])
def test_frozen_weights_alone(overlaps):
    check("adapters_on_frozen_embedding", 2, ("weights",), overlaps=overlaps)


@pytest.mark.parametrize("offload", [OPTIMIZER, EVERYTHING])
@pytest.mark.parametrize(("case", "config"), [("gradient_clipping", ZERO), ("tied_by_sharing_a_parameter", None)])
def test_replicas_and_ties(case, config, offload):
    check(case, 2, offload, config, replicas=2)


def wide():
    """Layers of one size, so that each allocation reuses memory that another has just freed."""
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6)]
    return Case(layers, lambda _: (torch.randn(64, 64), torch.randn(64, 64)))


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3)


def save_and_resume(folder, first, second, config):
    """Return the weights after two steps, with a change of engine between them if the two differ."""
    made, batches = build(wide, 2 * PER_STEP)
    engine, data = engine_for(made, 2, first, config, adam), iter(batches)
    engine.train_batch(data)
    if first != second:
        engine.save_checkpoint(folder)
        engine = engine_for(build(wide, 0)[0], 2, second, config, adam)
        engine.load_checkpoint(folder)
    engine.train_batch(data)
    assert engine.optimizer.param_groups[0]["fused"] is None
    state = [value for each in engine.optimizer.state.values() for value in each.values() if value.dim()]
    assert state and all(value.is_cpu == ("optimizer" in second) for value in state)
    return engine.full_state_dict()


@pytest.mark.parametrize("config", [None, BF16])
@pytest.mark.parametrize(("first", "second"), [((), EVERYTHING), (EVERYTHING, OPTIMIZER), (OPTIMIZER, ())])
def test_a_checkpoint_resumes_with_or_without_offloading(tmp_path, first, second, config):
    want = on_gpus(2, save_and_resume, tmp_path, (), (), config)[0]
    got = on_gpus(2, save_and_resume, tmp_path, first, second, config)[0]
    torch.testing.assert_close(got, want, **{"rtol": 1e-2, "atol": 1e-4} if config else {})


def evaluate_and_write(offload):
    made, batches = build(wide, PER_STEP)
    engine, alone = engine_for(made, 2, offload), build(wide, 0)[0].layers
    model, optimizer = whole_model(alone).cuda(), {}
    for step in range(3):
        for parameter in (*engine.module.parameters(), *model.parameters()):
            parameter.data[:1] *= 1 + step
        want = sum(F.mse_loss(forward(alone, x), y) for x, y in to_gpu(batches[:5])) / 5
        assert float(engine.eval_batch(iter(batches), num_micro_batches=5)) == pytest.approx(want.item(), rel=1e-5)
        engine.train_batch(iter(batches))
        same = lambda parameters: optimizer.setdefault("sgd", sgd(parameters))  # noqa: E731
        train_plainly(alone, F.mse_loss, to_gpu(batches), PER_STEP, optimizer=same)
    return engine.full_state_dict(), to_cpu(model.state_dict())


@pytest.mark.parametrize("offload", [OPTIMIZER, EVERYTHING])
def test_evaluation_and_a_scripts_writes(offload):
    assert_same(*on_gpus(2, evaluate_and_write, offload)[0], rounding=True)


def write_through_the_optimizer():
    made, batches = build(wide, PER_STEP)
    engine = engine_for(made, 1, OPTIMIZER)
    engine.train_batch(iter(batches))
    for master in engine.optimizer.param_groups[0]["params"]:  # as a schedule-free optimizer's eval() does
        master.data.fill_(0.5)
    return engine.full_state_dict()


def test_a_write_to_the_optimizers_tensors_reaches_the_weights():
    assert all((tensor == 0.5).all() for tensor in on_gpus(1, write_through_the_optimizer)[0].values())


def unfreeze():
    made, batches = build(wide, PER_STEP)
    alone = build(wide, 0)[0].layers
    for layers in (made.layers, alone):
        layers[2].requires_grad_(False)
    engine, optimizer = engine_for(made, 1, ("weights",)), sgd(whole_model(alone).cuda().parameters())
    for _ in range(2):
        engine.train_batch(iter(batches))
        train_plainly(alone, F.mse_loss, to_gpu(batches), PER_STEP, optimizer=lambda _: optimizer)
        for layers in (made.layers, alone):
            layers[2].requires_grad_(True)
    return engine.full_state_dict(), to_cpu(whole_model(alone).state_dict())


def test_an_offloaded_weight_learns_once_it_is_unfrozen():
    assert_same(*on_gpus(1, unfreeze)[0], rounding=True)


def trace(path):
    made, batches = build(wide, PER_STEP)
    engine = engine_for(made, 1, EVERYTHING)
    with engine.trace(path):
        engine.train_batch(iter(batches))


def test_the_trace_shows_the_copies(tmp_path):
    on_gpus(1, trace, tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text()
    assert all(name in text for name in ("fetch weights", "offload activations", "the optimizer step on the host"))


# Each wait, as the stream's method and the functions through which the offloading code calls it.
WAITS = {
    "for fetched weights": ("wait_event", "weights.py:make_ready"),
    "for fetched activations": ("wait_event", "activations.py:make_ready"),
    "before activations are freed": ("wait_event", "activations.py:free"),
    "before gradients are freed": ("wait_event", "weights.py:_free_gradients"),
    "for fetched gradients": ("wait_event", "weights.py:_install_gradients"),
    "before a fetch writes": ("wait_stream", "link.py:fetch"),
    "before an offload reads": ("wait_stream", "link.py:offload"),
    "before the host reads gradients": ("synchronize", "weights.py:running"),
}


def train_without(method, caller):
    """Return the trained weights, or None if the simulated GPU has noticed the missing wait."""
    original, skipped = getattr(torch.cuda.Stream, method), []

    def wait(*args):
        frames = (f"{frame.filename.rpartition('/')[2]}:{frame.function}" for frame in inspect.stack(0)[1:5])
        callers = [name for name in frames if not name.endswith((":wait", ":_finish", ":_finished", ":_start"))]
        return skipped.append(method) if callers[0] == caller else original(*args)

    with mock.patch.object(torch.cuda.Stream, method, wait):
        try:
            state = train(wide, 1, EVERYTHING)[0]
        except (RuntimeError, stagewise.PipelineError) as error:
            assert "a wait is missing" in str(error)
            state = None
    return state, bool(skipped)


@needs_simulator
@pytest.mark.parametrize("wait", [*WAITS, "none"])
def test_the_result_is_wrong_without_any_one_wait(wait):
    (ending,) = on_fresh_gpus(1, train_without, *WAITS.get(wait, ("wait_event", "")))
    (state, was_skipped), want = ending.result, plainly(wide)[0]
    is_right = state is not None and all(torch.allclose(state[name], want[name], 1e-5, 1e-6) for name in want)
    assert was_skipped == (wait != "none") != is_right


class FailsSecond(nn.Tanh):
    calls = 0

    def forward(self, x):
        FailsSecond.calls += 1
        if FailsSecond.calls == 2:
            raise ValueError("on purpose")
        return super().forward(x)


def copies_after_a_failure(waits):
    """The second pass fails while the first one's activations leave, and the next chunk's weights arrive."""
    made, batches = build(wide, PER_STEP)
    made.layers[0][1] = FailsSecond()
    engine = engine_for(made, 1, EVERYTHING)
    skipping = contextlib.nullcontext() if waits else mock.patch.object(HostLink, "abandon")
    with skipping, pytest.raises(stagewise.PipelineError, match="on purpose"):
        engine.train_batch(iter(batches))
    assert all(parameter.is_cpu and parameter.isfinite().all() for parameter in engine.module.parameters())
    torch.cuda.current_stream().synchronize()
    link = engine._parts.executor._offloader._link
    return link._inward.query(), link._outward.query()


@needs_simulator
@pytest.mark.parametrize("waits", [False, True])
def test_a_failed_step_leaves_no_copy_running(waits):
    (ending,) = on_fresh_gpus(1, copies_after_a_failure, waits)
    assert ending.result == (waits, waits)
