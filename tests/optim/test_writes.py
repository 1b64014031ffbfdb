"""What a script or an optimizer writes between steps reaches every copy of a weight."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same, held_state, make_engine, own_share
from torch import nn

import stagewise
from stagewise.optim.fingerprints import Fingerprints, read

BF16, ZERO = {"bf16": {"enabled": True}}, {"zero_optimization": {"stage": 1}}
SHARDED = {"shards": 2, "tensor_parallel": {"0": "colwise_gather"}}
LAYOUTS = {
    "tied": (2, {}, {}),
    "tied in bf16": (2, BF16, {}),
    "replicas in bf16": (1, BF16, {}),
    "zero": (1, ZERO, {}),
    "zero in bf16": (1, ZERO | BF16, {}),
    "shards": (1, {}, SHARDED),
    "shards in bf16": (1, BF16, SHARDED),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def layers():
    torch.manual_seed(0)
    made = [nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 8)]
    made[3].weight = made[0].weight
    return made


def loss_fn(outputs, labels):
    return F.mse_loss(outputs.float(), labels)


def batches():
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, 4, 8, generator=generator)) for _ in range(4)]


def engine_of(layout, optimizer=sgd):
    stages, config, module = LAYOUTS[layout]
    count = 2 if stages == 1 and not module else 4
    return make_engine(layers(), stages, loss_fn, None, module, micro_batches=count, config=config, optimizer=optimizer)


def step(engine):
    return engine.train_batch(own_share(engine, batches()))


def plain_step(model, optimizer):
    for inputs, labels in batches():
        (loss_fn(model(inputs), labels) / 4).backward()
    optimizer.step()
    optimizer.zero_grad()


def stepped(optimizer):
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class Averaging(torch.optim.Optimizer):
    """SGD whose `swap` exchanges the weights with their average, as a schedule-free optimizer's modes do."""

    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in stepped(self):
            if weight.grad is not None:
                average = self.state[weight].setdefault("average", weight.clone())
                average.lerp_(weight.sub_(weight.grad, alpha=self.param_groups[0]["lr"]), 0.2)

    def swap(self):
        for weight, state in self.state.items():
            weight.data, state["average"] = state["average"], weight.data


def rounds(optimizer, train, look):
    seen = {}
    for number in range(2):
        for _ in range(3):
            train()
        optimizer.swap()
        seen |= {f"{name} {number}": value.detach().float().clone() for name, value in look().items()}
        optimizer.swap()
    return seen


def evaluate_averages(layout):
    engine = engine_of(layout, Averaging)
    return rounds(
        engine.optimizer,
        lambda: step(engine),
        lambda: {"loss": engine.eval_batch(own_share(engine, batches()))} | (engine.full_state_dict() or {}),
    )


@each_layout
def test_an_optimizers_writes_reach_every_copy(layout):
    model = nn.Sequential(*layers())
    optimizer = Averaging(model.parameters())
    want = rounds(
        optimizer,
        lambda: plain_step(model, optimizer),
        lambda: {"loss": sum(loss_fn(model(x), y) for x, y in batches()) / 4} | model.state_dict(),
    )
    got = on_ranks(2, evaluate_averages, layout)[0]
    torch.testing.assert_close(got, want, rtol=0, atol=6e-3 if "bf16" in layout else 1e-5)


def write_on_the_last_rank(layout):
    engine = engine_of(layout)
    step(engine)
    before = engine.full_state_dict()
    if engine.global_rank == 1:
        engine.module.get_parameter("3.weight").data.neg_()
    after = engine.full_state_dict()
    step(engine)
    return before, after, engine.full_state_dict()


def write_on_all_ranks(layout):
    engine = engine_of(layout)
    step(engine)
    engine.module.get_parameter(f"{3 * engine.stage_id}.weight").data.neg_()
    step(engine)
    return engine.full_state_dict()


@each_layout
def test_one_ranks_write_counts_as_everyones(layout):
    before, after, trained = on_ranks(2, write_on_the_last_rank, layout)[0]
    assert_same(after, before | {name: -before[name] for name in ("0.weight", "3.weight")})
    assert_same(trained, on_ranks(2, write_on_all_ranks, layout)[0])


def swap_for_a_save(layout, folder, through):
    engine = engine_of(layout)
    step(engine)
    tensors = {"module": engine.module.parameters(), "optimizer": stepped(engine.optimizer), None: ()}[through]
    kept = {tensor: tensor.detach().clone() for tensor in tensors}
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for tensor in kept:
            tensor.data.fill_(0.5)
        engine.eval_batch(own_share(engine, batches()))
        engine.save_checkpoint(folder)
        for tensor, value in kept.items():
            tensor.data.copy_(value)
        for _ in range(3):
            step(engine)
    return engine.full_state_dict()


def load_in_fp32(folder):
    engine = engine_of("tied")
    engine.load_checkpoint(folder)
    return engine.full_state_dict()


@pytest.mark.parametrize("layout", ["tied in bf16", "zero in bf16"])
@pytest.mark.parametrize("through", ["module", "optimizer"])
def test_a_swap_is_saved_and_leaves_the_run_alone(tmp_path, layout, through):
    want = on_ranks(2, swap_for_a_save, layout, tmp_path, None)[0]
    assert_same(on_ranks(2, swap_for_a_save, layout, tmp_path, through)[0], want)
    saved = on_ranks(2, load_in_fp32, tmp_path)[0]
    assert_same(saved, {name: torch.full(tensor.shape, 0.5) for name, tensor in want.items()})


def write_to_one_replicas_master():
    engine = engine_of("replicas in bf16")
    if engine.global_rank == 1:
        stepped(engine.optimizer)[0].data.fill_(0.3)
    step(engine)
    return [master.detach() for master in stepped(engine.optimizer)]


def test_replicas_masters_stay_equal():
    first, second = on_ranks(2, write_to_one_replicas_master)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first[0] - 0.3).abs().max() < 0.1


def write_different_values():
    engine = engine_of("tied")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (weight := engine.module.get_parameter(f"{3 * engine.stage_id}.weight")).data.fill_(engine.stage_id + 1)
        engine.full_state_dict()
    return weight.unique().tolist(), [str(each.message) for each in caught]


def test_of_different_values_the_owners_stays_with_a_warning():
    (first, (text,)), (second, _) = on_ranks(2, write_different_values)
    assert first == second == [1.0]
    assert "'weight' of layer 0" in text


def write_to_a_frozen_weight():
    model = layers()
    model[1].requires_grad_(False)
    engine = make_engine(model, 1, loss_fn, micro_batches=2)
    if engine.global_rank == 1:
        model[1][0].bias.fill_(2.0)
    step(engine)
    return model[1][0].bias.unique().tolist()


def test_a_write_to_a_frozen_weight_reaches_the_replicas():
    assert on_ranks(2, write_to_a_frozen_weight) == [[2.0], [2.0]]


def keep_an_average():
    engine = engine_of("tied")
    average, history = torch.optim.swa_utils.AveragedModel(engine.module), []
    frozen, start = copy.deepcopy(engine.module), held_state(engine)
    for _ in range(3):
        step(engine)
        average.update_parameters(engine.module)
        history.append(held_state(engine))
    assert_same(frozen.state_dict(), start)
    means = {name: sum(each[name] for each in history) / 3 for name in start}
    assert_same(average.module.state_dict(), means, rounding=True)


def test_the_module_can_be_copied():
    on_ranks(2, keep_an_average)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fingerprint_shows_any_change_and_ignores_its_neighbours(dtype):
    tensor = torch.randn(600, 512, dtype=dtype)
    nudged = tensor.clone()
    nudged[-1, -1] = torch.nextafter(nudged[-1, -1], torch.tensor(9, dtype=dtype))
    variants = [
        tensor,
        -tensor,
        tensor.flip(0),
        tensor.roll(8, 0),
        tensor.flip(1),
        nudged,
        torch.ones(3),
        tensor.clone(),
    ]
    (found,) = read(Fingerprints(dict(enumerate(variants)), tensor.device, 0))
    assert found[0] == found[7]
    assert len(set(found.values())) == 7


class GlobalNorm(torch.optim.SGD):
    def __init__(self, params, limit):
        super().__init__(params, lr=0.1)
        self.limit = limit

    def step(self):
        nn.utils.clip_grad_norm_(stepped(self), self.limit)
        super().step()


class DistanceOverGradients(torch.optim.Optimizer):
    """Makes its state in its constructor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0, "squares": 0.0})
        for weight in stepped(self):
            self.state[weight]["start"] = weight.detach().clone()

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        distance = sum((weight - self.state[weight]["start"]).square().sum() for weight in stepped(self)).sqrt()
        group["squares"] += sum(float(weight.grad.square().sum()) for weight in stepped(self))
        for weight in stepped(self):
            weight -= weight.grad * (distance + 1e-4) / group["squares"] ** 0.5


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params, make):
        self.inner = make(params)
        super().__init__(self.inner.param_groups, {})
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class TrustRatio(torch.optim.SGD):
    def step(self):
        for weight in stepped(self):
            weight.grad /= weight.grad.norm()
        super().step()


def warnings_of(layout, optimizer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = engine_of(layout, optimizer)
    assert all(tensor.grad is None for tensor in stepped(engine.optimizer))
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("layout", "optimizer", "named"),
    [
        ("tied", functools.partial(GlobalNorm, limit=1.0), "GlobalNorm"),
        ("zero", DistanceOverGradients, "DistanceOverGradients"),
        ("tied", functools.partial(Wrapper, make=functools.partial(GlobalNorm, limit=1.0)), "Wrapper"),
        ("shards", TrustRatio, "TrustRatio"),
        ("tied", TrustRatio, None),
        ("tied", functools.partial(GlobalNorm, limit=float("inf")), None),
        ("tied", functools.partial(Wrapper, make=torch.optim.Adam), None),
        ("shards", Averaging, None),
        ("replicas in bf16", DistanceOverGradients, None),
    ],
)
def test_an_optimizer_that_depends_on_the_split_is_named(layout, optimizer, named):
    texts = on_ranks(2, warnings_of, layout, optimizer)[0]
    assert [text.partition(" uses a statistic")[0] for text in texts] == ([named] if named else [])


class WithTable(nn.Linear):
    def __init__(self, table):
        super().__init__(8, 8)
        self.register_buffer("table", table)


def write_beside_a_shared_buffer():
    made = [WithTable(table) for table in [torch.ones(1)] * 2]
    engine = make_engine(made, 2, loss_fn, config=BF16)
    engine.train_batch(iter(batches()))
    made[0].weight.data.fill_(3.0)
    engine.train_batch(iter(batches()))
    return engine.full_state_dict()


def test_stages_that_share_only_a_buffer_take_a_write():
    assert on_ranks(2, write_beside_a_shared_buffer)[0]["0.weight"].min() > 2


@pytest.mark.parametrize(("dtype", "size"), [(torch.float64, 128), (torch.float32, 64), (torch.bfloat16, 512)])
@pytest.mark.parametrize("factor", [-1, 2])
def test_a_change_to_the_top_bits_of_one_column_shows(dtype, size, factor):
    weight = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    before = Fingerprints({0: weight}, weight.device, 0)
    weight[:, 3] *= factor
    one, other = read(before, Fingerprints({0: weight}, weight.device, 0))
    assert one != other


def load_into_a_model_with_a_frozen_stage(folder):
    for is_resumed in (False, True):
        model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
        model[0].weight.data.fill_(0.1), model[0].bias.data.zero_()
        module = stagewise.split(model, 2, loss_fn=loss_fn)
        engine = stagewise.initialize(model=module, optimizer=sgd, config={"train_batch_size": 4})[0]
        if not is_resumed:
            engine.train_batch(iter(batches()))
            engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    with pytest.raises(stagewise.ConfigError, match="This model was split"):
        model.state_dict()


def test_the_original_model_is_stale_after_a_load(tmp_path):
    on_ranks(2, load_into_a_model_with_a_frozen_stage, tmp_path)
