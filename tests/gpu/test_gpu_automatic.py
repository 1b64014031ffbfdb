"""Automatic micro-batches and selective recomputation on GPUs."""

import pytest
import torch
from gpu_language_models import VOCAB, load, plain_stepper, save_llama
from support.gpus import counters, needs_simulator, on_gpus
from support.plain import sgd

import stagewise
from stagewise.plan.actions import Block, Method
from stagewise.plan.layout import Layout
from stagewise.plan.plan import unmeasured_plan


def rows_of(count):
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(VOCAB, (4 + number * 5 % 9,), generator=generator) for number in range(count)]
    return [{"input_ids": each, "labels": each.masked_fill(torch.arange(len(each)) < 2, -100)} for each in ids]


def engine_of(folder, rows, count, config=None):
    blocks = [tuple(Block(at, at + 1, Method.CHEAP, ("mm",)) for at in part) for part in ((1, 2), (3, 4))]
    pipeline = {"plan": unmeasured_plan(Layout(2), (0, 3, 6), "zb-h1", count, blocks)}
    sizes = {"train_batch_size": len(rows), "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 0}
    module = stagewise.split(load(folder), 2, partition_method="auto")
    config = sizes | {"pipeline": pipeline} | (config or {})
    return stagewise.initialize(model=module, optimizer=sgd, training_data=rows, config=config)[0]


def _train(folder, config, tolerance):
    rows = rows_of(12)
    engine, step = engine_of(folder, rows, 3, config), plain_stepper(load(folder))
    batches = [{key: value[None].cuda() for key, value in row.items()} | {"attention_mask": None} for row in rows]
    for _ in range(3):
        assert float(engine.train_batch()) == pytest.approx(float(step(batches)), rel=tolerance)


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        ({}, 1e-5),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 2e-2),
        ({"fp16": {"enabled": True, "initial_scale_power": 12}}, 5e-3),
    ],
)
def test_equals_the_plain_loop(tmp_path, config, tolerance):
    on_gpus(2, _train, save_llama(tmp_path), config, tolerance)


def _synchronisations(folder, count):
    engine = engine_of(folder, rows_of(3 * count), count)
    for _ in range(3):
        before = counters()
        engine.train_batch()
    return (counters() - before)["synchronisations"]


@needs_simulator
def test_no_synchronisation_for_each_micro_batch(tmp_path):
    few, many = (on_gpus(2, _synchronisations, save_llama(tmp_path), count) for count in (2, 8))
    assert many == few
