"""With `"auto"` micro-batches, any rows give the weights of a plain loop that takes them one at a time."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.families import VOCAB, step_plainly, tiny_model
from support.memory import peak_bytes
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same
from torch import nn

import stagewise

AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 0}
LENGTHS = [9, 3, 17, 5, 2, 12, 7, 30, 4, 4, 6, 21, 8, 2, 11, 5]


def rows_of(lengths):
    """Return rows as a tokenizer gives them. Their prompts have no labels, and every fifth has none at all."""
    generator, rows = torch.Generator().manual_seed(2), []
    for number, length in enumerate(lengths):
        ids = torch.randint(2, VOCAB, (length,), generator=generator).tolist()
        prompt = length if number % 5 == 4 else length // 3
        rows.append({"input_ids": ids, "attention_mask": [1] * length, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def engine_of(model, rows, size, stages, pipeline=None, config=None, collate_fn=None, **arguments):
    module = stagewise.split(model, stages, **arguments)
    config = AUTO | {"train_batch_size": size, "pipeline": pipeline or {}} | (config or {})
    return stagewise.initialize(model=module, optimizer=sgd, training_data=rows, collate_fn=collate_fn, config=config)[
        0
    ]


def check_steps(engine, alone, rows, size, steps, data=None):
    optimizer, endless = sgd(alone.parameters()), itertools.cycle(rows)
    for _ in range(steps):
        own = [{key: torch.tensor([value]) for key, value in row.items()} for row in itertools.islice(endless, size)]
        if any((row["labels"][:, 1:] != -100).any() for row in own):
            assert float(engine.train_batch(data)) == pytest.approx(step_plainly(alone, own, optimizer), rel=2e-5)
        else:
            engine.train_batch(data)
    if (found := engine.full_state_dict()) is not None:
        torch.testing.assert_close(found, alone.state_dict(), rtol=1e-4, atol=2e-6)


@functools.cache
def _weights(family, lora):
    return tiny_model(family, lora)


def fresh(family, lora=False):
    return copy.deepcopy(_weights(family, lora))


def _train(family, lengths, size, stages, count=None, lora=False):
    rows, config = rows_of(lengths), {"gradient_accumulation_steps": count} if count else {}
    engine = engine_of(fresh(family, lora), rows, size, stages, config=config)
    check_steps(engine, fresh(family, lora), rows, size, 2)
    return engine._parts.automatic.collator.format.packs


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=2, max_size=20),
    family=st.sampled_from(["mistral", "bloom"]),
    layout=st.sampled_from([(1, 2), (2, 1), (2, 2)]),
    per_replica=st.integers(1, 7),
)
def test_any_rows_give_the_plain_loops_weights(lengths, family, layout, per_replica):
    stages, replicas = layout
    on_ranks(stages * replicas, _train, family, lengths, per_replica * replicas, stages)


@pytest.mark.parametrize(
    ("family", "lora", "packs"),
    [
        ("llama", True, True),
        ("gpt2", False, True),
        ("gemma2", False, True),  # a soft cap, and sliding windows in every other block
        ("qwen3", False, True),
        ("gpt_neo", False, True),  # its mask table is shorter than the step
        ("roberta", False, False),  # its positions start after the padding index
        ("mamba", False, False),
        ("gemma3n_text", False, False),
    ],
)
def test_rows_are_packed_where_the_model_allows(family, lora, packs):
    assert on_ranks(2, _train, family, LENGTHS, 8, 2, 2, lora)[0] == packs


def _work():
    rows = rows_of(LENGTHS)
    engine = engine_of(fresh("llama"), rows, len(rows), 1)
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.train_batch()
    events = [(event.name, event.input_shapes) for event in profile.events()]
    pairs = sum(shapes[0][2] * shapes[1][2] for name, shapes in events if name == "aten::scaled_dot_product_attention")
    logits = [shapes[0][0] for name, shapes in events if name == "aten::cross_entropy_loss"]
    return pairs, logits


def test_attention_and_the_head_cost_what_the_rows_and_labels_do():
    pairs, logits = on_ranks(1, _work)[0]
    assert pairs == 4 * sum(length**2 for length in LENGTHS)
    labelled = sum(label != -100 for row in rows_of(LENGTHS) for label in row["labels"][1:])
    assert sum(logits) == labelled + len(logits)  # each slice has one more token, as the loss shifts


def _own_iterator(replicas):
    rows = rows_of(LENGTHS)
    engine = engine_of(fresh("llama"), None, 8, 2)
    own = rows[engine.grid.get_data_parallel_id() :: replicas]
    data = iter(own) if engine.is_first_stage() else None
    check_steps(engine, fresh("llama"), rows, 8, 2, data)
    with pytest.raises(stagewise.EndOfData, match="rows short"):
        engine.train_batch(data)
    assert float(engine.eval_batch(iter(own))) > 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_rows_from_an_iterator(replicas):
    on_ranks(2 * replicas, _own_iterator, replicas)


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows_of(LENGTHS))


def _resume(folder, stages, saves, is_stream):
    rows = _Stream() if is_stream else rows_of(LENGTHS)
    engine = engine_of(fresh("llama"), rows, 6, stages, {"shuffle": not is_stream}, partition_method="auto")
    if saves:
        engine.train_batch()
        engine.save_checkpoint(folder)
    else:
        engine.load_checkpoint(folder)
    return [float(engine.train_batch()) for _ in range(3)], engine.full_state_dict()


@pytest.mark.parametrize("is_stream", [False, True])
def test_resuming_on_any_layout(tmp_path, is_stream):
    losses, weights = on_ranks(2, _resume, tmp_path, 2, True, is_stream)[0]
    assert_same(on_ranks(2, _resume, tmp_path, 2, False, is_stream)[0][1], weights)
    other, found = on_ranks(2, _resume, tmp_path, 1, False, is_stream)[0]
    assert other == pytest.approx(losses, rel=1e-5)
    assert_same(found, weights, rounding=True)


def _budget():
    """The longest row comes late, and the planner must know of it from the start."""
    rows = rows_of([20] * 300 + [60] + [20] * 19)
    start = functools.partial(engine_of, rows=rows[:320], size=32, stages=2, config={"gradient_accumulation_steps": 2})
    with pytest.raises(stagewise.ConfigError, match="The least that would fit") as refusal:
        start(fresh("llama"), pipeline={"memory_budget": 1000})
    budget = int(1.2 * int(str(refusal.value).split("would fit is ")[1].split()[0]))
    engine = start(fresh("llama"), pipeline={"memory_budget": budget})
    engine.data_iterator.next_rows(256)
    profiles = engine._parts.budget._measured.count
    assert peak_bytes(engine, None) <= budget
    assert engine.plan.micro_batches > 2
    assert engine._parts.budget._measured.count == profiles


def test_micro_batches_shrink_to_fit_a_budget():
    on_ranks(2, _budget, seconds=120)


class _Mixing(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


def _summed(outputs, targets):
    return stagewise.Mean(F.mse_loss(outputs, targets, reduction="sum"), len(targets))


def _layers(middle, loss_fn):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), nn.Dropout(0.0 if middle is nn.Tanh else 0.5), middle(), nn.Linear(4, 1)]
    rows = [(torch.randn(4), torch.randn(1)) for _ in range(16)]
    alone = copy.deepcopy(nn.Sequential(*layers))
    module = stagewise.PipelineModule(layers, 2, loss_fn=loss_fn)
    config = AUTO | {"train_batch_size": 16}
    engine = stagewise.initialize(model=module, optimizer=sgd, training_data=rows, config=config)[0]
    inputs, targets = map(torch.stack, zip(*rows, strict=True))
    assert float(engine.train_batch()) == pytest.approx(F.mse_loss(alone(inputs), targets).item(), rel=1e-5)


def _refused(function, message, *arguments):
    with pytest.raises(stagewise.ConfigError, match=f'cannot be "auto": .*{message}'):
        function(*arguments)


def test_a_list_of_layers():
    on_ranks(2, _layers, nn.Tanh, _summed)


def _count_of_one(outputs, targets):
    return stagewise.Mean(F.mse_loss(outputs, targets), 1)


@pytest.mark.parametrize(
    ("message", "function", "arguments"),
    [
        ("batch norm", _layers, (functools.partial(nn.BatchNorm1d, 4), _summed)),
        ("affect each other", _layers, (_Mixing, _summed)),
        ("plain tensor", _layers, (nn.Tanh, F.mse_loss)),
        ("counts 1 and 1 apart, but 1 together", _layers, (nn.Tanh, _count_of_one)),
        ("router loss", _train, ("mixtral", LENGTHS, 8, 2)),
    ],
)
def test_rows_that_are_not_independent_are_refused(message, function, arguments):
    on_ranks(2, _refused, function, message, *arguments)


def _corrected():
    engine = engine_of(fresh("llama"), rows_of(LENGTHS), 16, 2)
    before = engine.plan
    for _ in range(3):
        engine.train_batch()
    assert engine.plan.programs == before.programs
    assert engine.plan.prediction.peak_bytes == before.prediction.peak_bytes
    return before.prediction.seconds, engine.plan.prediction.seconds


def test_the_predicted_time_is_corrected_alike_on_every_rank():
    first, second = on_ranks(2, _corrected)
    assert first == second
    assert first[0] != first[1]
