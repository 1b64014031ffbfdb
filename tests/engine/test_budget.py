"""A memory budget is kept, changes no result, and is rejected with the minimum that would fit."""

import copy
import json
import re
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES
from support.memory import peak_bytes
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import assert_same, check_case, make_engine
from torch import nn

import stagewise


def wide_model():
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.BatchNorm1d(32))
        for _ in range(8)
    ]


def batches(count=4, rows=512):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, rows, 32, generator=generator)) for _ in range(count)]


def planned(budget, partition="auto", **pipeline):
    module = {"partition_method": partition, "example": batches()[0]}
    return make_engine(wide_model(), 2, F.mse_loss, {"memory_budget": budget} | pipeline, module)


def least_that_fits(partition):
    with pytest.raises(stagewise.ConfigError, match=r"weights .* optimizer state .* activations") as error:
        planned(1000, partition)
    return int(re.search(r"least that would fit is (\d+) bytes", str(error.value))[1])


def train_within(share, partition):
    budget = int(share * least_that_fits(partition))
    engine, data = planned(budget, partition), batches(8)
    peak = peak_bytes(engine, iter(data))
    recomputed = sum(len(action.blocks) for program in engine.plan.programs for action in program)
    want = train_plainly(wide_model(), F.mse_loss, data, 4)[0]
    return budget, peak, recomputed, engine.full_state_dict(), want


@pytest.mark.parametrize("partition", ["auto", "uniform"])
def test_more_memory_means_less_recomputation_and_the_same_weights(partition):
    counts = []
    for share in (1, 1.4, 20):
        ranks = on_ranks(2, train_within, share, partition)
        budget, _, recomputed, got, want = ranks[0]
        assert_same(got, want)
        assert max(rank[1] for rank in ranks) <= 1.05 * budget
        counts.append(recomputed)
    assert counts[0] > 0
    assert counts[1] > 0
    assert counts[2] == 0


@pytest.mark.parametrize("case", CASES)
def test_every_case_under_the_planner(case):
    check_case(case, 2, {"memory_budget": "1GiB"}, {"partition_method": "auto"})


def plan_at_the_first_step():
    budget = int(1.2 * least_that_fits("uniform"))
    engine = make_engine(wide_model(), 2, F.mse_loss, {"memory_budget": budget})
    engine.train_batch(iter(batches(rows=16)))
    small = repr(engine.plan)
    engine.train_batch(iter(batches()))
    large = repr(engine.plan), max(engine.plan.prediction.peak_bytes) <= budget
    with pytest.warns(RuntimeWarning, match="memory_budget may be exceeded"):
        engine.train_batch(iter(batches(rows=2048)))
    return small, *large


def test_a_larger_micro_batch_gets_a_new_plan_or_a_warning():
    for small, large, fits in on_ranks(2, plan_at_the_first_step):
        assert small.count("none") == 2
        assert large.count("none") < 2
        assert fits


def profile_and_look():
    layers, example = [*wide_model(), nn.Dropout()], batches()[0]
    before, kept, draws = (
        copy.deepcopy(nn.Sequential(*layers).state_dict()),
        copy.deepcopy(example),
        torch.get_rng_state(),
    )
    make_engine(layers, 2, F.mse_loss, {"memory_budget": "auto"}, {"partition_method": "auto", "example": example})
    assert_same(nn.Sequential(*layers).state_dict(), before)
    assert all(map(torch.equal, (*example, torch.get_rng_state()), (*kept, draws)))
    assert all(parameter.grad is None for layer in layers for parameter in layer.parameters())


def test_profiling_leaves_no_trace():
    on_ranks(2, profile_and_look)


class FirstCall(nn.Linear):
    """Sets itself up from its first input, and keeps notes outside its buffers."""

    def __init__(self):
        super().__init__(32, 32)
        self.is_ready, self.seen, self.calls = False, [], torch.zeros(())

    def forward(self, x):
        if not self.is_ready:
            self.bias.data.copy_(-x.detach().mean(0))
            self.register_buffer("first", x.detach()[0].clone())
            self.is_ready = True
        self.seen.append(len(x))
        self.calls += 1
        return super().forward(x) + self.first + 0.01 * (len(self.seen) + self.calls)


def train_after_profiling(partition):
    layers, data = [FirstCall(), FirstCall()], batches(5, rows=8)
    want = train_plainly(copy.deepcopy(layers), F.mse_loss, data[1:], 4)[1]
    module = {"partition_method": partition, "example": data[0]}
    engine = make_engine(layers, 2, F.mse_loss, {"memory_budget": "1GiB"}, module)
    assert float(engine.train_batch(iter(data[1:]))) == pytest.approx(want[0], rel=1e-6)


@pytest.mark.parametrize("partition", ["auto", "uniform"])
def test_a_layer_does_not_see_the_profilers_calls(partition):
    on_ranks(2, train_after_profiling, partition)


class Wrapped(stagewise.PipelineModule):
    """Keeps state around its chunks, and writes into their inputs and outputs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls, self.notes, self.scale, self.skips = 0, types.SimpleNamespace(rows=[]), 1.0, False
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, value):
        self.calls += 1
        self.steps += 1
        self.notes.rows.append(len(value))
        return value if self.skips else super().forward(value.mul_(2)).mul_(self.scale)


def profile_a_subclass(partition, attributes):
    example, hooked = batches(1, rows=8)[0], []
    model = Wrapped(wide_model(), num_stages=2, loss_fn=F.mse_loss, partition_method=partition, example=example)
    vars(model).update(attributes)
    model.register_forward_hook(lambda *_: hooked.append(1))
    config = {"train_batch_size": 32, "gradient_accumulation_steps": 4, "optimizer": {"type": "SGD"}}
    engine, *_ = stagewise.initialize(model=model, config=config | {"pipeline": {"memory_budget": "1GiB"}})
    assert engine.plan.prediction is not None
    assert (model.calls, model.notes.rows, model.steps.item(), hooked) == (0, [], 0, [])
    assert torch.equal(example[0], batches(1, rows=8)[0][0])
    model.scale, model.skips = 1.0, False
    engine.train_batch(iter(batches(rows=8)))
    assert model.calls == len(hooked) == 4 * engine.plan.layout.chunks_per_stage


@pytest.mark.parametrize(
    ("partition", "attributes"),
    [("auto", {}), ("uniform", {}), ("uniform", {"scale": None}), ("uniform", {"skips": True})],
)
def test_profiling_leaves_no_trace_in_a_subclass_that_wraps_forward(partition, attributes):
    on_ranks(2, profile_a_subclass, partition, attributes)


def save_and_load(path):
    first = planned(int(1.3 * least_that_fits("auto")))
    first.plan.save(path)
    with warnings.catch_warnings(action="error"):
        second = make_engine(wide_model(), 2, F.mse_loss, {"plan": path}, {"partition_method": "auto"})
        second.train_batch(iter(batches()))
    assert second.plan == first.plan
    with pytest.raises(stagewise.ConfigError, match="is for 4 micro-batches, but this job has 5"):
        make_engine(wide_model(), 2, F.mse_loss, {"plan": path}, {"partition_method": "auto"}, micro_batches=5)


def load_error(path):
    with pytest.raises(stagewise.ConfigError) as error:
        make_engine(wide_model(), 2, F.mse_loss, {"plan": path}, {"partition_method": "auto"})
    return str(error.value)


def test_a_saved_plan_is_followed_and_a_damaged_one_rejected(tmp_path):
    path = tmp_path / "plan.json"
    on_ranks(2, save_and_load, str(path))
    data = json.loads(path.read_text())
    data["programs"][0].reverse()
    path.write_text(json.dumps(data))
    assert all("cannot be used" in text for text in on_ranks(2, load_error, str(path)))


def ask_too_early():
    model = stagewise.PipelineModule(wide_model(), num_stages=2, loss_fn=F.mse_loss, partition_method="auto")
    with pytest.raises(stagewise.ConfigError, match="placed by initialize"):
        list(model.parameters())
    with pytest.raises(stagewise.ConfigError, match="example="):
        stagewise.initialize(model=model, config={"train_batch_size": 4})

    def groups(_):
        return torch.optim.SGD([{"params": [p for name, p in model.named_parameters() if "bias" in name]}], lr=0.1)

    data = list(zip(*batches()[0], strict=True))
    engine, *_ = stagewise.initialize(model=model, optimizer=groups, training_data=data, config={"train_batch_size": 4})
    return float(engine.train_batch())


def test_an_automatic_partition_waits_for_initialize():
    assert on_ranks(2, ask_too_early)[0] > 0
