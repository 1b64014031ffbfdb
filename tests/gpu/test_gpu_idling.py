"""Count what leaves a GPU idle: synchronisations, copies from pageable memory, and per-parameter kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import assert_on_gpu, to_gpu
from gpu_language_models import engine_of, load, padded_batches, plain_stepper, save_llama
from support.cases import VOCAB, WIDTH, next_token
from support.gpus import counters, needs_simulator, on_gpus
from support.plain import sgd
from support.training import MODES, make_engine
from torch import nn
from torch.utils._pytree import tree_map_only

import stagewise

pytestmark = needs_simulator

MICRO_BATCHES = 8
SPARE = 6  # synchronisations in a step, for its loss and its norm. Too few to hide one for each micro-batch.


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.register_buffer("table", torch.rand(WIDTH) if kind in ("buffers", "statistics") else None)
        self.kind = kind

    def forward(self, x):
        hidden = self.norm(x)
        if self.kind == "buffers":
            hidden = hidden * self.table
        if self.kind == "statistics":
            self.table.lerp_(hidden.detach().mean((0, 1)), 0.1)
        if self.kind == "dropout":
            hidden = F.dropout(hidden, 0.1)
        if self.kind == "metrics":
            stagewise.report("size", hidden.abs().mean())
            stagewise.report("positive", stagewise.Mean(hidden.relu().sum(), (hidden > 0).sum()))
        return x + self.down(F.gelu(self.up(hidden)))


def layers(depth, kind="plain"):
    return [nn.Embedding(VOCAB, WIDTH), *(Block(kind) for _ in range(depth)), nn.Linear(WIDTH, VOCAB)]


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def counted_loss(logits, labels):
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0, reduction="sum")
    return stagewise.Mean(total, (labels != 0).sum())


def token_batches(count):
    return [next_token(index) for index in range(count)]


def steady_step(step, batches):
    """Return the counters of the second step, in which the engine also checks its recomputation."""
    for _ in range(2):
        before = counters()
        step(iter(batches))
    return counters() - before


def causes(spent, kind):
    return {name.partition("/")[2]: count for name, count in spent.most_common() if name.startswith(f"{kind}/")}


def assert_synchronises_as(plain, shallow, deep):
    __tracebackhide__ = True
    kind = "synchronisations"
    for stage, (few, many) in enumerate(zip(shallow, deep, strict=True)):
        assert many["launches"] > few["launches"], "the counters do not see this stage's blocks"
        assert many[kind] <= min(few[kind], plain[kind] + SPARE), (
            f"stage {stage} synchronises {few[kind]} times a step with 4 blocks and {many[kind]} times with 8, "
            f"the plain loop {plain[kind]} times: {causes(many, kind)}"
        )


def spent_by_stage(depth, kind, mode):
    loss_fn = counted_loss if kind == "mean loss" else token_loss
    engine = make_engine(layers(depth, kind), 2, loss_fn, MODES[mode], micro_batches=MICRO_BATCHES)
    assert_on_gpu(engine)
    spent = steady_step(engine.train_batch, token_batches(MICRO_BATCHES))
    assert len(engine.metrics) == (2 if kind == "metrics" else 0)
    return spent


@functools.cache
def plain_layers_spend(kind):
    return on_gpus(1, spent_plainly, kind)[0]


def spent_plainly(kind):
    model = nn.Sequential(*layers(8, kind)).cuda()
    optimizer = sgd(model.parameters())

    def step(batches):
        for inputs, labels in batches:
            token_loss(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return steady_step(step, to_gpu(token_batches(MICRO_BATCHES)))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "off") for kind in ("plain", "buffers", "statistics", "metrics", "mean loss")),
        *((kind, "non-reentrant") for kind in ("buffers", "metrics", "dropout")),
        ("buffers", "reentrant"),
    ],
)
def test_a_stage_synchronises_no_more_than_the_plain_loop(kind, mode):
    shallow, deep = (on_gpus(2, spent_by_stage, depth, kind, mode) for depth in (4, 8))
    assert_synchronises_as(plain_layers_spend(kind), shallow, deep)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return [on_gpus(1, save_llama, tmp_path_factory.mktemp("llama"), depth)[0] for depth in (4, 8)]


def spent_by_llama_stage(folder, mode):
    module = stagewise.split(load(folder), 2, partition_method="uniform")
    engine = engine_of(module, MICRO_BATCHES, {"pipeline": MODES[mode]})
    return steady_step(engine.train_batch, padded_batches(MICRO_BATCHES))


def spent_by_plain_llama(folder):
    return steady_step(plain_stepper(load(folder)), to_gpu(padded_batches(MICRO_BATCHES)))


@pytest.mark.parametrize("mode", ["off", "non-reentrant"])
def test_a_hugging_face_stage_synchronises_no_more_than_the_plain_loop(llamas, mode):
    shallow, deep = (on_gpus(2, spent_by_llama_stage, folder, mode) for folder in llamas)
    assert_synchronises_as(on_gpus(1, spent_by_plain_llama, llamas[1])[0], shallow, deep)


def pageable_copies(stages, micro_batches):
    engine = make_engine(layers(2), stages, token_loss, micro_batches=micro_batches)
    batches = tree_map_only(torch.Tensor, torch.Tensor.pin_memory, token_batches(micro_batches))
    return steady_step(engine.train_batch, batches)["pageable_copies"]


@pytest.mark.parametrize("stages", [1, 2])
def test_pinned_batches_stay_pinned(stages):
    few, many = (on_gpus(stages, pageable_copies, stages, count) for count in (2, 8))
    assert all(map(int.__le__, many, few)), f"by stage, {few} pageable copies with 2 micro-batches and {many} with 8"


def spent_by_update(depth, config):
    """Count from the moment the last backward pass reaches the embedding to the end of the step."""
    readings, model = [], layers(depth)

    def watch(_module, _inputs, output):
        output.register_hook(lambda _: readings.append(counters()))

    model[0].register_forward_hook(watch)
    config = config | {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
    engine = make_engine(model, 1, token_loss, config=config, optimizer=None)
    steady_step(engine.train_batch, token_batches(4))
    assert engine.skipped_steps == 0
    return counters() - readings[-1]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"gradient_clipping": 0.01},
        {"bf16": {"enabled": True}},
        {"fp16": {"enabled": True, "initial_scale_power": 8}, "gradient_clipping": 0.01},
    ],
    ids=["fp32", "clipped", "bf16", "fp16 clipped"],
)
def test_the_update_launches_no_more_kernels_for_more_parameters(config):
    few, many = (on_gpus(1, spent_by_update, depth, config)[0] for depth in (2, 6))
    assert 0 < many["launches"] <= few["launches"], (
        f"the update launches {few['launches']} kernels for 15 parameters and {many['launches']} for 39. "
        f"The added ones: {causes(many - few, 'launches')}"
    )


def launches_for_each_micro_batch(depth, config):
    engines = (make_engine(layers(depth), 1, token_loss, micro_batches=count, config=config) for count in (2, 3))
    few, many = (steady_step(engine.train_batch, token_batches(3)) for engine in engines)
    return many["launches"] - few["launches"]


def test_summing_gradients_in_fp32_takes_no_kernel_of_its_own():
    def for_four_blocks(config):
        few, many = (on_gpus(1, launches_for_each_micro_batch, depth, config)[0] for depth in (2, 6))
        return many - few

    assert 0 < for_four_blocks({"bf16": {"enabled": True}}) <= for_four_blocks({})
