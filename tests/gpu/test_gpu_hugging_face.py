"""A Hugging Face model from files, split over GPUs, learns from padded rows what it learns in a plain loop."""

import functools

import peft
import pytest
import torch.distributed as dist
from gpu_cases import ZERO, to_cpu, to_gpu
from gpu_language_models import engine_of, load, padded_batches, plain_loss, plain_stepper, save_llama
from support.gpus import join_eagerly, on_gpus
from support.training import MODES, assert_same, own_share

import stagewise

STEPS, PER_STEP = 2, 4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Model folders, keyed by whether the head is tied to the embedding."""
    return {tied: on_gpus(1, save_llama, tmp_path_factory.mktemp("llama"), 4, 32, tied)[0] for tied in (False, True)}


def split(folder, lora, **arguments):
    return stagewise.split(load(folder, lora), **arguments)


def from_pretrained(folder, _lora, **arguments):
    return stagewise.from_pretrained(folder, **arguments)


def train(make, folder, lora, stages, shards, config, out):
    replicas = dist.get_world_size() // stages // shards
    topology = stagewise.PipeModelDataParallelTopology(stages, shards, replicas)
    where = {"topology": topology} if shards > 1 else {"num_stages": stages}
    engine = engine_of(make(folder, lora, partition_method="uniform", **where), PER_STEP // replicas, config)
    data = own_share(engine, padded_batches((STEPS + 1) * PER_STEP))
    losses = [float(engine.train_batch(data)) for _ in range(STEPS)] + [float(engine.eval_batch(data))]
    engine.save_pretrained(out)
    return engine.full_state_dict(), losses


def train_plainly(folder, lora):
    batches = to_gpu(padded_batches((STEPS + 1) * PER_STEP))
    step = plain_stepper(model := load(folder, lora))
    losses = [float(step(batches[number * PER_STEP :][:PER_STEP])) for number in range(STEPS)]
    return to_cpu(model.state_dict()), [*losses, plain_loss(model.eval(), batches[-PER_STEP:]).item()]


@functools.cache
def plainly(folder, lora):
    return on_gpus(1, train_plainly, folder, lora)[0]


def read_back(folder, lora, out):
    return to_cpu((peft.PeftModel.from_pretrained(load(folder), out) if lora else load(out)).state_dict())


def check(make, folder, out, stages, *, replicas=1, shards=1, lora=False, config=None, **where):
    __tracebackhide__ = True
    want, want_losses = plainly(folder, lora)
    ranks = on_gpus(stages * replicas * shards, train, make, folder, lora, stages, shards, config, out, **where)
    got = ranks[0][0]
    assert_same(got, want, rounding=True)
    assert [losses for _, losses in ranks] == [pytest.approx(want_losses, rel=1e-5)] * len(ranks)
    assert_same(on_gpus(1, read_back, folder, lora, out)[0], got)
    return got


@pytest.mark.parametrize("make", [split, from_pretrained])
@pytest.mark.parametrize(("tied", "stages", "mode"), [(False, 2, "off"), (True, 3, "non-reentrant")])
def test_training_evaluation_and_save_pretrained(folders, tmp_path, make, tied, stages, mode):
    check(make, folders[tied], tmp_path, stages, config={"pipeline": MODES[mode]})


@pytest.mark.parametrize("mode", ["off", "reentrant"])
def test_lora(folders, tmp_path, mode):
    got = check(split, folders[False], tmp_path, 2, lora=True, config={"pipeline": MODES[mode]})
    learnt = [bool(tensor.any()) for name, tensor in got.items() if "lora_B" in name]
    assert learnt == [True] * 8


def test_replicas_weigh_their_tokens(folders, tmp_path):
    check(from_pretrained, folders[True], tmp_path, 2, replicas=2, config=ZERO)


def test_tensor_parallelism(folders, tmp_path):
    check(from_pretrained, folders[False], tmp_path, 2, shards=2)


def test_a_default_group_that_is_bound_to_a_device(folders, tmp_path):
    check(split, folders[True], tmp_path, 4, join=join_eagerly)
