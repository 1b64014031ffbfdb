"""What the example did not show either keeps the budget, or gets a warning. A run that keeps it gets none."""

import dataclasses
import json
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.memory import peak_bytes
from support.plain import train_plainly
from support.ranks import on_ranks
from support.training import assert_same, make_engine
from torch import nn

import stagewise
from stagewise.plan import estimates
from stagewise.plan.actions import Method
from stagewise.plan.layout import Layout
from stagewise.plan.planner import Request, choose_plan
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost


def pair(rows, width=64):
    return tuple(torch.randn(2, rows, width, generator=torch.Generator().manual_seed(rows)))


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def four(layer, *args):
    torch.manual_seed(0)
    return [layer(*args) for _ in range(4)]


def planned(layers, example, budget, **pipeline):
    return make_engine(layers, 2, F.mse_loss, {"memory_budget": budget} | pipeline, {"example": example})


def least(make):
    with pytest.raises(stagewise.ConfigError) as error:
        make(1000)
    return int(re.search(r"fit is (\d+) bytes", str(error.value))[1])


def tight(layers, example, share=1.05):
    budget = int(share * least(lambda size: planned(layers(), example, size)))
    return planned(layers(), example, budget), budget


def budget_warnings(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return " ".join(str(each.message) for each in caught if "budget" in str(each.message))


class Buffered(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.mlp, self.change = mlp(), change
        self.register_buffer("table", torch.zeros(1024, 64))

    def forward(self, x):
        if self.change == "written":
            self.table[: len(x)] = x.detach()
        elif self.change == "replaced":
            self.table = torch.cat([x.detach(), self.table[: -len(x)]])
        return self.mlp(x) + self.table[: len(x)]


def train_with_buffers(change):
    engine, budget = tight(lambda: four(Buffered, change), pair(256), share=1)
    engine.train_batch(iter([pair(256)] * 4))
    # The profiler does not see the release of the buffers that were there when it started.
    unseen = sum(buffer.nbytes for buffer in engine.module.buffers()) * (change != "constant")
    return (peak_bytes(engine, iter([pair(256)] * 8)) - unseen) / budget


@pytest.mark.parametrize("change", ["constant", "written", "replaced"])
def test_buffers_keep_the_least_budget(change):
    assert 0.5 < max(on_ranks(2, train_with_buffers, change)) <= 1


def train_with_small_messages(rows):
    engine, budget = tight(lambda: four(nn.Linear, 16, 16), pair(rows, 16), share=1)
    return peak_bytes(engine, iter([pair(rows, 16)] * 8)) / budget


@pytest.mark.parametrize("rows", [8, 188])
def test_headers_keep_the_least_budget(rows):
    assert max(on_ranks(2, train_with_small_messages, rows)) <= 1


class Routed(nn.Module):
    def __init__(self, by_mask):
        super().__init__()
        self.mlp, self.by_mask = mlp(), by_mask

    def forward(self, x):
        chosen, result = x[:, 0] > 0, x.clone()
        chosen = chosen if self.by_mask else slice(int(chosen.sum()))
        result[chosen] += 0.01 * self.mlp(x[chosen])
        return result


def route_more_rows(by_mask):
    few, every = pair(512), pair(512)
    few[0][:, 0], every[0][:, 0] = -9, 9
    few[0][:16, 0] = 9
    engine, budget = tight(lambda: four(Routed, by_mask), few, share=2)
    text = [
        budget_warnings(lambda data=data: engine.train_batch(iter([data] * 4))) for data in (few, few, every, every)
    ]
    peak = peak_bytes(engine, iter([every] * 8))
    want = train_plainly(four(Routed, by_mask), F.mse_loss, [few] * 8 + [every] * 16, 4)[0]
    return text, peak / budget, engine.full_state_dict(), want


@pytest.mark.parametrize("by_mask", [True, False])
def test_routing_that_passes_the_budget_is_named_and_planned_for(by_mask):
    ranks = on_ranks(2, route_more_rows, by_mask)
    assert "was exceeded in train_batch" in ranks[0][0][2]
    for text, share, _, _ in ranks:
        assert text[:2] == ["", ""] and share <= 1
    assert_same(*ranks[0][2:])


def follow_a_saved_plan(path, is_older):
    first, budget = tight(lambda: four(mlp), pair(256))
    data = first.plan.as_data()
    for key in ("shapes", "batch_bytes", "is_data_dependent") * is_older:
        del data[key]
    (path := path / str(first.global_rank)).write_text(json.dumps(data))

    def first_step(rows):
        engine = planned(four(mlp), None, budget, plan=str(path))
        return budget_warnings(lambda: engine.train_batch(iter([pair(rows)] * 4)))

    return first_step(256), first_step(2048)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_saved_plan_notices_a_larger_first_step(tmp_path, is_older):
    for usual, larger in on_ranks(2, follow_a_saved_plan, tmp_path, is_older):
        assert not usual and "exceeded" in larger


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


def evaluate():
    data = [pair(200 + index) for index in range(50)]
    engine, budget = tight(lambda: [*four(mlp), Noise()], pair(256))
    whole = make_engine([*four(mlp), Noise()], 2, F.mse_loss)
    got, want = [], whole.eval_batch(iter(data), num_micro_batches=50, reduce_output=None)

    def run(_):
        got[:] = engine.eval_batch(iter(data), num_micro_batches=50, reduce_output=None)

    assert not budget_warnings(lambda: run(None))
    assert got == want
    assert peak_bytes(mock.Mock(module=engine.module, train_batch=run), None) <= budget
    with pytest.raises(StopIteration, match="of its 60"):
        engine.eval_batch(iter(data), num_micro_batches=60)
    assert not budget_warnings(lambda: engine.eval_batch(iter([pair(300)]), num_micro_batches=1))
    assert "exceeded in eval_batch" in budget_warnings(
        lambda: engine.eval_batch(iter([pair(4096)]), num_micro_batches=1)
    )


def test_a_long_evaluation_keeps_the_budget_and_its_results_and_a_large_one_warns():
    on_ranks(2, evaluate)


def unfreeze(share):
    def layers():
        return [layer.requires_grad_(index == 3) for index, layer in enumerate(four(mlp, 128))]

    engine, budget = tight(layers, pair(4, 128), share)
    engine.train_batch(iter([pair(4, 128)] * 4))
    before = engine.plan.prediction.peak_bytes[0]
    engine.module.requires_grad_(True)
    text = budget_warnings(lambda: engine.train_batch(iter([pair(4, 128)] * 4)))
    return text, engine.plan.prediction.peak_bytes[0] / before, peak_bytes(engine, iter([pair(4, 128)] * 8)) / budget


def test_unfreezing_is_planned_for_and_warned_of_only_if_nothing_fits():
    assert all("unfrozen parameters" in text for text, _, _ in on_ranks(2, unfreeze, 1))
    for text, growth, share in on_ranks(2, unfreeze, 3):
        assert not text and growth > 1.5 and share <= 1


def save_in_the_background(folder, share):
    engine, _ = tight(lambda: four(mlp, 128), pair(4, 128), share)
    engine.train_batch(iter([pair(4, 128)] * 4))
    engine.save_checkpoint(folder, background=True)
    is_background = engine._parts.saver._thread is not None
    engine.wait_for_checkpoint()
    assert engine.load_checkpoint(folder)[0]
    return is_background


@pytest.mark.parametrize(("share", "is_background"), [(1, False), (3, True)])
def test_a_save_runs_in_the_background_only_if_its_copy_fits(tmp_path, share, is_background):
    assert on_ranks(2, save_in_the_background, tmp_path, share) == [is_background] * 2


class Sum(nn.Linear):
    def forward(self, parts):
        return super().forward(parts[0] + parts[1])


def train_on_smaller_micro_batches():
    whole = torch.randn(64, 8)
    engine = planned([Sum(8, 8), nn.Linear(8, 8)], ((whole, whole), whole), "1GiB")
    plan = engine.plan
    for rows in range(2, 6):
        engine.train_batch(iter([((whole[:rows], whole[:rows]), whole[:rows])] * 4))
    return engine.plan.programs is plan.programs  # only its predicted time is corrected


def test_an_example_with_one_tensor_in_several_places_covers_smaller_micro_batches():
    assert all(on_ranks(2, train_on_smaller_micro_batches))


def train_on_padded_rows(attention):
    from transformers import LlamaConfig, LlamaForCausalLM

    def make(budget):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, attn_implementation=attention, **sizes))
        config = {"train_batch_size": 8, "gradient_accumulation_steps": 4, "optimizer": {"type": "SGD"}}
        config["pipeline"] = {"memory_budget": budget}
        return stagewise.initialize(model=stagewise.split(model, 2, example=full), config=config)[0]

    ids = torch.randint(50, (2, 256))
    full = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    data = [full | {"attention_mask": (torch.arange(256) < torch.tensor([[256], [n]])).long()} for n in range(200, 208)]
    engine = make(budget := int(1.05 * least(make)))
    assert full["attention_mask"].all()
    return peak_bytes(engine, iter(data)) / budget


def test_padded_rows_keep_the_budget_of_an_unpadded_example():
    assert max(on_ranks(2, train_on_padded_rows, "sdpa")) <= 1


def count_joins(count, is_tight):
    sizes = LayerBytes(10, 10, 10, 10, 100, 10, 0, 120, 140, 140, 50, 60, 10, 10, 10)
    recompute = (Method.FULL, RecomputeCost(1, 1, 10)), (Method.CHEAP, RecomputeCost(1, 0.3, 50, 10, 0, 130, 140))
    layer = LayerCost(LayerTimes(1, 2, 1, 1, 1), sizes, recompute)
    request = Request(layouts=[Layout(2)], micro_batches=4, schedule="1f1b")
    request = dataclasses.replace(request, budgets=(45 * count,) * 2) if is_tight else request
    with mock.patch.object(estimates, "joined", calls := Counted(estimates.joined)):
        choose_plan(Profile((layer,) * count), request)
    return calls.count


@dataclasses.dataclass
class Counted:
    function: object
    count: int = 0

    def __call__(self, *args):
        self.count += 1
        return self.function(*args)


@pytest.mark.parametrize("is_tight", [False, True])
def test_the_planners_work_grows_about_as_the_layers_do(is_tight):
    assert count_joins(1000, is_tight) <= 8 * count_joins(250, is_tight)  # the square would be 16
