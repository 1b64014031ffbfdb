"""On GPUs, every split, schedule and axis learns what the plain loop does."""

import gc
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import PER_STEP, PLACEMENTS, ZERO, check_on_gpus, gpu_engine, to_gpu
from support.cases import CASES
from support.commands import stagewise as command
from support.dropout import train_with_dropout, train_with_masks
from support.gpus import gpu_environment, join_eagerly, on_fresh_gpus, on_gpus
from support.plain import forward, whole_model
from support.sharded import STYLES, language_model
from support.training import MODES, assert_same, build, make_engine, own_share

import stagewise

SHARDED = {"shards": 2, "tensor_parallel": STYLES}
# Cases in which the device matters: the values sent between stages, their layout, or how a buffer is written.
CROSSING = [
    *("frozen_first_stage", "stage_without_parameters", "gradient_cut_off_midway", "boolean_mask", "dict_batch"),
    *("structure_that_varies", "unused_output", "transposed_output", "sliced_output", "expanded_output"),
    *("channels_last", "half_precision_between_layers", "in_place_relu"),
    *("statistic_written_through_data", "statistic_assigned_to_data"),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["token_ids", "adapters_on_frozen_embedding", "batch_norm", "gradient_clipping"])
def test_one_stage_equals_the_plain_loop(case, mode):
    check_on_gpus(case, 1, MODES[mode])


@pytest.mark.parametrize("case", CROSSING)
def test_unusual_values_are_sent_and_recomputed(case):
    check_on_gpus(case, 2, MODES["non-reentrant"])


@pytest.mark.parametrize("schedule", PLACEMENTS)
def test_every_schedule(schedule):
    check_on_gpus("large_activations", 3, {"schedule": schedule})


@pytest.mark.parametrize("schedule", ["zb-h1", "interleaved", "zb-v"])
def test_reentrant_recomputation_under_other_schedules(schedule):
    check_on_gpus("batch_norm", 2, MODES["reentrant"] | {"schedule": schedule})


def test_the_planners_choice():
    check_on_gpus("token_ids", 3, {"memory_budget": "1GiB"}, {"partition_method": "auto"})


@pytest.mark.parametrize("case", ["tied_by_spec", "tied_by_sharing_a_parameter", "tied_by_sharing_a_module"])
def test_tied_weights_around_a_middle_stage(case):
    check_on_gpus(case, 3)


@pytest.mark.parametrize("config", [{}, ZERO], ids=["whole", "zero"])
@pytest.mark.parametrize("case", ["tied_by_sharing_a_parameter", "batch_norm", "gradient_clipping"])
def test_replicas(case, config):
    check_on_gpus(case, 2, config=config, replicas=2)


@pytest.mark.parametrize(
    ("stages", "replicas", "pipeline"),
    [(2, 1, MODES["reentrant"]), (2, 1, {"schedule": "zb-v"}), (2, 2, MODES["non-reentrant"])],
    ids=["line", "v", "all axes"],
)
def test_tensor_parallelism(stages, replicas, pipeline):
    check_on_gpus(language_model, stages, pipeline, SHARDED, ZERO, replicas=replicas)


@pytest.mark.parametrize(("case", "config"), [("large_activations", {}), ("tied_by_spec", ZERO)])
def test_ranks_that_share_a_gpu(case, config):
    check_on_gpus(case, 2, config=config, replicas=2, shared=True)


@pytest.mark.parametrize(
    ("case", "stages", "replicas", "schedule"),
    [
        ("token_ids", 3, 1, "1f1b"),
        ("token_ids", 4, 1, "zb-h1"),
        ("tied_by_spec", 3, 1, "1f1b"),
        ("tied_by_spec", 4, 1, "1f1b"),
        ("tied_by_sharing_a_module", 4, 1, "1f1b"),
        ("token_ids", 3, 1, "zb-v"),
        ("tied_by_spec", 3, 1, "dualpipev"),
        ("tied_by_spec", 3, 1, "interleaved"),
        ("tied_by_spec", 2, 2, "1f1b"),
        ("tied_by_spec", 3, 2, "interleaved"),
    ],
)
def test_a_default_group_that_is_bound_to_a_device(case, stages, replicas, schedule):
    check_on_gpus(case, stages, {"schedule": schedule}, config=ZERO, replicas=replicas, join=join_eagerly)


def eight_layers():
    made = CASES["tied_by_sharing_a_parameter"]()
    made.layers[1:1] = CASES["plain"]().layers[:2]
    return made


@pytest.mark.parametrize("schedule", ["interleaved", "v-half"])
def test_a_bound_device_with_two_chunks_on_four_stages(schedule):
    check_on_gpus(eight_layers, 4, {"schedule": schedule}, join=join_eagerly)


def test_a_bound_device_with_tensor_parallelism():
    check_on_gpus(language_model, 2, module=SHARDED, join=join_eagerly)


@pytest.mark.parametrize(("stages", "mode"), [*((1, mode) for mode in MODES), (2, "reentrant"), (3, "non-reentrant")])
def test_dropout_masks_are_the_same_on_any_split_and_when_recomputed(stages, mode):
    _, masks, _ = on_gpus(1, train_with_dropout, 1, {})[0]
    assert not torch.equal(masks[0][0], masks[0][1])
    got = on_gpus(stages, train_with_dropout, stages, MODES[mode])[0][0]
    assert_same(got, on_gpus(1, train_with_masks, masks, "cuda")[0])


def masked_loss(outputs, labels):
    kept = labels > 0
    stagewise.report("sign", stagewise.Mean(((outputs > 0) & kept).sum(), kept.sum()))
    stagewise.report("size", outputs.abs().mean())
    return stagewise.Mean((F.mse_loss(outputs, labels, reduction="none") * kept).sum(), kept.sum())


def score(stages, schedule):
    case, batches = build("lengths_that_vary", PER_STEP)
    case.loss_fn = masked_loss
    engine = gpu_engine(case, stages, {"schedule": schedule})
    # Training goes last, so that both calls see the first weights.
    calls = engine.eval_batch, engine.train_batch
    return [{"loss": float(call(own_share(engine, batches)))} | dict(engine.metrics) for call in calls]


def score_plainly():
    case, batches = build("lengths_that_vary", PER_STEP)
    whole_model(case.layers).cuda()
    each = [forward(case.layers, inputs.cuda()).detach().cpu() for inputs, _ in batches]
    outputs, labels = torch.cat(each, 1), torch.cat([labels for _, labels in batches], 1)
    return {
        "loss": float((outputs - labels)[labels > 0].square().mean()),
        "sign": float((outputs[labels > 0] > 0).float().mean()),
        "size": sum(float(output.abs().mean()) for output in each) / len(each),
    }


@pytest.mark.parametrize(("stages", "replicas", "schedule"), [(3, 1, "1f1b"), (2, 2, "zb-v")])
def test_every_rank_gets_the_loss_and_the_metrics(stages, replicas, schedule):
    want = pytest.approx(on_gpus(1, score_plainly)[0], rel=1e-5)
    assert on_gpus(stages * replicas, score, stages, schedule) == [[want, want]] * stages * replicas


def evaluate_outputs():
    case, batches = build("batch_norm", 3)
    engine = gpu_engine(case, 3)
    got = engine.eval_batch(iter(batches), compute_loss=False, reduce_output=None, num_micro_batches=3)
    if not engine.is_last_stage():
        return got
    model = whole_model(build("batch_norm", 0)[0].layers).cuda().eval()
    torch.testing.assert_close(got, [model(inputs) for inputs, _ in to_gpu(batches)], rtol=0, atol=0)
    return len(got)


def test_evaluation_gives_the_last_stage_the_outputs():
    assert on_gpus(3, evaluate_outputs) == [None, None, 3]


RANK = """
import torch
from support.dropout import train_with_dropout
from support.training import MODES
torch.use_deterministic_algorithms(True)
state = train_with_dropout(2, {"schedule": "zb-h1"} | MODES["non-reentrant"])[0]
if state is not None:
    torch.save(state, "state.pt")
"""


@pytest.mark.parametrize(("shared", "replicas"), [(True, 1), (True, 2), (False, 1), (False, 2)])
def test_dropout_with_several_ranks(shared, replicas):
    pipeline = {"schedule": "zb-h1"} | MODES["non-reentrant"]
    endings = on_fresh_gpus(2 * replicas, train_with_dropout, 2, pipeline, replicas, shared=shared)
    assert [(ending.error, ending.exit_code) for ending in endings] == [(None, 0)] * len(endings)
    assert f"on cuda with {'gloo' if shared else 'nccl'}" in endings[0].output
    assert_same(endings[0].result[0], on_gpus(1, train_with_dropout, 1, {})[0][0], rounding=replicas > 1)


def test_the_command_gives_each_rank_a_gpu(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    variables = gpu_environment(2)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), *sys.path]))
    code, out, err = command(tmp_path, "run", "--ranks", 2, "rank.py", **variables)
    assert code == 0, err
    assert "on cuda with nccl" in out
    assert_same(torch.load(tmp_path / "state.pt"), on_gpus(1, train_with_dropout, 1, {})[0][0])


def train_on_batches_from(device):
    case, batches = build("token_ids", PER_STEP)
    engine = gpu_engine(case, 2)
    engine.train_batch((inputs.to(device), labels.to(device)) for inputs, labels in batches)
    return engine.full_state_dict()


def test_batches_that_are_already_on_the_gpu():
    assert_same(*(on_gpus(2, train_on_batches_from, device)[0] for device in ("cuda", "cpu")))


class CountsInBackward(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count.data_ptr()  # as a Triton kernel does to read it
        output = super().forward(x)
        output.register_hook(self.note)
        return output

    def note(self, _gradient):
        self.count.data += 1


def count_backward_passes():
    engine = make_engine([layer := CountsInBackward()], 1, torch.nn.MSELoss(), {"schedule": "gpipe"})
    engine.train_batch(iter([(torch.ones(1, 2), torch.ones(1, 2))] * 4))
    return float(layer.count)


def test_a_buffer_that_forward_only_reads_keeps_what_backward_writes():
    assert on_gpus(1, count_backward_passes) == [4.0]


def write_buffers_between_steps():
    layer = torch.nn.Linear(2, 2)
    layer.register_buffer("small", torch.zeros(2))
    layer.register_buffer("large", torch.zeros(4096))
    engine = make_engine([layer], 1, torch.nn.MSELoss())
    for _ in range(2):
        engine.train_batch(iter([(torch.ones(1, 2), torch.ones(1, 2))] * 4))
        gc.collect()
        layer.small.add_(1)
        layer.large.add_(1)
    return float(layer.small.mean()), float(layer.large.mean())


def test_a_script_may_write_constant_buffers_between_steps():
    assert on_gpus(1, write_buffers_between_steps) == [(2.0, 2.0)]
