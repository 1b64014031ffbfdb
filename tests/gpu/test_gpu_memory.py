"""The memory budget holds, as measured by the GPU's allocator."""

import gc
import warnings

import pytest
import torch
from gpu_language_models import engine_of, padded_batches, save_llama
from support.gpus import on_gpus
from support.training import make_engine
from torch import nn

import stagewise

MIB = 2**20


def peak_of(engine, batches, steps):
    """Return the peak memory, excluding what the process already holds, such as cuBLAS's workspace."""
    gc.collect()
    others = torch.cuda.memory_allocated() - sum(parameter.nbytes for parameter in engine.module.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        engine.train_batch(iter(batches))
    return torch.cuda.max_memory_allocated() - others


def peak_within(budget, stages):
    layers = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6)]
    example = tuple(torch.randn(2, 1024, 64))
    engine = make_engine(layers, stages, nn.MSELoss(), {"memory_budget": budget}, {"example": example})
    return peak_of(engine, [example] * 4, steps=2)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_budget_holds_by_the_allocators_count(stages):
    budget = 11 * MIB
    tight, ample = (max(on_gpus(stages, peak_within, size, stages)) for size in (budget, 100 * budget))
    assert tight <= 1.05 * budget < ample


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    return on_gpus(1, save_llama, tmp_path_factory.mktemp("llama"), 2, 2**13)[0]


def peak_with_large_logits(folder, budget):
    """The logits take 16 MiB, and the loss and its gradient as much again each."""
    batches = padded_batches(2, longest=256)
    module = stagewise.from_pretrained(folder, num_stages=2, partition_method="uniform", example=batches[0])
    return peak_of(engine_of(module, 2, {"pipeline": {"memory_budget": budget}}), batches, steps=1)


def test_a_sliced_loss_keeps_the_budget(large_vocabulary):
    assert max(on_gpus(2, peak_with_large_logits, large_vocabulary, 14 * MIB)) <= 14 * MIB


def test_a_sliced_loss_is_found_where_the_whole_logits_do_not_fit(large_vocabulary):
    on_gpus(2, peak_with_large_logits, large_vocabulary, "auto", memory=16 * MIB)


def peak_of_initialize(folder, budget, partition_method):
    gc.collect()
    others = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    example = padded_batches(1, longest=256)[0]
    module = stagewise.from_pretrained(folder, num_stages=2, partition_method=partition_method, example=example)
    engine = engine_of(module, 2, {"pipeline": {"memory_budget": budget}})
    return torch.cuda.max_memory_allocated() - others, engine.plan.slices


@pytest.mark.parametrize("partition_method", ["uniform", "auto"])
def test_profiling_keeps_the_budget_too(large_vocabulary, partition_method):
    for peak, slices in on_gpus(2, peak_of_initialize, large_vocabulary, 14 * MIB, partition_method):
        assert peak <= 14 * MIB and slices > 1


@pytest.mark.parametrize("partition_method", ["uniform", "auto"])
def test_running_out_of_memory_in_profiling_rules_the_option_out(large_vocabulary, partition_method):
    """The budget is far more than the device has, so only the error can show that the logits do not fit."""
    found = on_gpus(2, peak_of_initialize, large_vocabulary, "1GiB", partition_method, memory=16 * MIB)
    assert [slices for _, slices in found] == [8, 8]


def run_out_of_memory(pipeline):
    layers = [nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(12)]
    example = tuple(torch.randn(2, 1024, 64))
    engine = make_engine(layers, 1, nn.MSELoss(), pipeline, {"example": example})
    with pytest.raises(stagewise.PipelineError) as caught:
        engine.train_batch(iter([example] * 4))
    return isinstance(caught.value, torch.OutOfMemoryError), str(caught.value)


@pytest.mark.parametrize(
    ("pipeline", "advice"),
    [
        ({}, "Set 'pipeline.memory_budget'"),
        ({"memory_budget": "1GiB"}, "Lower 'pipeline.memory_budget', which is 1.0 GiB"),
    ],
)
def test_running_out_of_memory_in_training_names_the_budget(pipeline, advice):
    is_torchs_error, text = on_gpus(1, run_out_of_memory, pipeline, memory=16 * MIB)[0]
    assert is_torchs_error and advice in text and "out of memory" in text


class Growing(nn.Linear):
    """Allocates more memory on request, with no change in shapes."""

    copies = 1

    def forward(self, x):
        return super().forward(x.repeat(self.copies, 1)).tanh()[: len(x)].clone()


def outgrow_the_example():
    layers, example = [Growing(64, 64) for _ in range(8)], tuple(torch.randn(2, 256, 64))
    engine = make_engine(layers, 1, nn.MSELoss(), {"memory_budget": 8 * MIB}, {"example": example})
    others = torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        engine.train_batch(iter([example] * 4))
    for layer in layers:
        layer.copies = 12
    with pytest.warns(RuntimeWarning, match="was exceeded in train_batch"):
        engine.train_batch(iter([example] * 4))
    assert torch.cuda.max_memory_allocated() > others.nbytes + 8 * MIB, "the script's statistics were reset"
    engine.train_batch(iter([example] * 4))
    return peak_of(engine, [example] * 4, steps=1)


def test_a_real_peak_above_the_budget_gets_a_warning_and_a_new_plan():
    assert on_gpus(1, outgrow_the_example)[0] <= 8 * MIB
