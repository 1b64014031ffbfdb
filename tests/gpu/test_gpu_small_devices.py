"""The planner fits models to devices that are too small for them, or that differ, and predicts their memory."""

import contextlib
import io
import re
import time

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from gpu_cases import to_cpu, to_gpu
from gpu_language_models import plain_loss
from support.gpus import counters, needs_simulator, on_gpus
from support.ranks import on_ranks
from torch import nn

import stagewise

pytestmark = needs_simulator

MIB, COUNT = 2**20, 4
ADAMW = {"lr": 1e-3, "eps": 1e-3, "weight_decay": 0.1}
LORA = {"r": 1, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Eight blocks of 0.8 MiB."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def token_batches(count):
    ids = torch.randint(64, (count, 2, 6), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return [{"input_ids": each, "attention_mask": mask, "labels": each.masked_fill(mask == 0, -100)} for each in ids]


def start(module, pipeline, config=None):
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": COUNT, "gradient_clipping": 0}
    config = sizes | {"optimizer": {"type": "AdamW", "params": ADAMW}, "pipeline": pipeline} | (config or {})
    return stagewise.initialize(model=module, config=config)[0]


def measured_step(engine, batches):
    """Return a step's counters, and its peaks on the device and on the host relative to their predictions."""
    import simulated_gpu

    engine.train_batch(iter(batches))
    torch.cuda.reset_peak_memory_stats()
    simulated_gpu.reset_peak_pinned_bytes()
    before, found, stage = counters(), engine.plan.prediction, engine.stage_id
    engine.train_batch(iter(batches))
    state = [each for own in engine.optimizer.state.values() for each in own.values() if each.is_cpu and each.dim()]
    data = sum(tensor.nbytes for batch in batches if isinstance(batch, tuple) for tensor in batch) // (1 + stage)
    on_host = simulated_gpu.peak_pinned_bytes() - data + sum(each.nbytes for each in state)
    peaks = torch.cuda.max_memory_allocated() / found.peak_bytes[stage]
    return counters() - before, peaks, found.host_bytes and on_host / found.host_bytes[stage]


def language_model(folder, lora):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA)) if lora else model


def train_plainly(folder, lora):
    model = language_model(folder, lora)
    model.reset_kernels()
    optimizer = torch.optim.AdamW([each for each in model.cuda().train().parameters() if each.requires_grad], **ADAMW)
    for _ in range(2):
        plain_loss(model, to_gpu(token_batches(COUNT))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return to_cpu(model.state_dict())


def train(folder, lora, pipeline, is_general):
    batches, stages = token_batches(COUNT), dist.get_world_size()
    arguments = {"example": batches[0], "partition_method": "auto"}
    arguments |= {"compute_loss": lambda model, batch: model(**batch).loss} if is_general else {}
    if lora:
        module = stagewise.split(language_model(folder, lora), stages, **arguments)
    else:
        module = stagewise.from_pretrained(folder, stages, **arguments)
    engine = start(module, pipeline)
    return measured_step(engine, batches), engine.plan.offload, engine.full_state_dict()


@pytest.mark.filterwarnings("error:pipeline.memory_budget")
@pytest.mark.parametrize(
    ("stages", "lora", "mib", "offloaded", "is_general"),
    [
        (2, False, 6, {"optimizer", "weights"}, False),
        (1, False, 6, {"optimizer", "weights"}, True),
        (2, False, 10, {"optimizer"}, False),
        (1, True, 3.5, {"weights"}, False),
        (2, True, 64, set(), False),
    ],
)
def test_a_model_larger_than_its_devices(folder, stages, lora, mib, offloaded, is_general):
    pipeline = {"offload": ["optimizer"] if offloaded == {"optimizer"} else "auto"}
    ranks = on_gpus(stages, train, folder, lora, pipeline, is_general, memory=int(mib * MIB), seconds=120)
    torch.testing.assert_close(ranks[0][2], on_gpus(1, train_plainly, folder, lora)[0], rtol=1e-4, atol=1e-5)
    for (spent, device, host), kinds, _ in ranks:
        assert set(kinds) - {"activations"} == offloaded
        assert device == pytest.approx(1, abs=0.05)
        assert not offloaded or host == pytest.approx(1, abs=0.05)
        if lora:  # frozen weights never go back, and come once for the forward passes and once for the backward passes
            assert spent["bytes_to_host"] < 0.1 * MIB
            assert spent["bytes_to_device"] < (2 * 6.6 if offloaded else 0.1) * MIB


def thin():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8)]
    return layers, [(rows, -rows) for rows in torch.randn(12, 2048, 8)]


def offload_activations():
    layers, batches = thin()
    module = stagewise.PipelineModule(layers, 2, loss_fn=F.mse_loss, partition_method="uniform", example=batches[0])
    pipeline = {"offload": ["activations"], "schedule": "gpipe", "memory_budget": "1.3MiB"}
    engine = start(module, pipeline, {"gradient_accumulation_steps": len(batches)})
    return measured_step(engine, batches), engine.plan.offload


def test_the_memory_of_offloaded_activations_is_predicted():
    for (spent, device, host), kinds in on_gpus(2, offload_activations):
        assert kinds == ("activations",)
        assert (device, host) == pytest.approx((1, 1), abs=0.05)
        assert spent["synchronisations"] < 6


def refusal(folder, pipeline):
    module = stagewise.from_pretrained(folder, 2, partition_method="auto", example=token_batches(1)[0])
    with pytest.raises(stagewise.ConfigError) as error:
        start(module, pipeline)
    return str(error.value), torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    ("pipeline", "text"),
    [
        ({"memory_budget": "6MiB"}, "Offloading would fit, with the optimizer and weights in host memory"),
        ({"memory_budget": "1MiB"}, "Offloading would not fit either"),
        ({"memory_budget": "6MiB", "offload": "auto", "host_memory_budget": "2MiB"}, "No plan fits 'pipeline.host_"),
        ({"memory_budget": ["6MiB"] * 3}, "lists 3 budgets, but there are 2 stages"),
    ],
)
def test_a_refusal_gives_its_cause_before_anything_is_allocated(folder, pipeline, text):
    for message, allocated in on_gpus(2, refusal, folder, pipeline):
        assert text in message
        assert allocated < 0.5 * MIB


def in_least_memory(folder):
    least = re.search(r"(\d+) bytes", refusal(folder, {"memory_budget": 1000, "offload": "auto"})[0])[1]
    module = stagewise.from_pretrained(folder, 2, partition_method="auto", example=token_batches(1)[0])
    return measured_step(start(module, {"memory_budget": int(least), "offload": "auto"}), token_batches(COUNT))[1]


def test_the_least_budget_that_a_refusal_names_fits(folder):
    assert max(on_gpus(2, in_least_memory, folder)) < 1.05


def replan(folder):
    """The first plan keeps the optimizer on the device, and the one for longer rows cannot."""
    module = stagewise.from_pretrained(folder, 1, partition_method="auto", example=token_batches(1)[0])
    engine, alone = start(module, {"memory_budget": "34MiB", "offload": "auto"}), language_model(folder, False)
    alone.reset_kernels()
    optimizer, kinds = torch.optim.AdamW(alone.train().parameters(), **ADAMW), []
    for repeats in (1, 1, 60, 1):
        batches = [{name: each.repeat(1, repeats) for name, each in batch.items()} for batch in token_batches(COUNT)]
        engine.train_batch(iter(batches))
        plain_loss(alone, batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        kinds.append(engine.plan.offload)
    torch.testing.assert_close(engine.full_state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    return kinds


def test_a_new_plan_moves_the_optimizer_in_the_middle_of_a_run(folder):
    assert ["optimizer" in kinds for kinds in on_gpus(1, replan, folder)[0]] == [False, False, True, True]


def with_deepspeed_keys():
    layers, batches = thin()
    module = stagewise.PipelineModule(layers, 2, loss_fn=F.mse_loss, activation_checkpoint_interval=1)
    config = {"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu", "pin_memory": True}}}
    config |= {"activation_checkpointing": {"cpu_checkpointing": True}, "gradient_accumulation_steps": len(batches)}
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        engine = start(module, {"schedule": "gpipe"}, config)
    engine.train_batch(iter(batches))
    on_host = all(each.is_cpu for own in engine.optimizer.state.values() for each in own.values())
    kinds = {action.kind for action in engine.plan.programs[engine.stage_id]}
    says_so = "its settings do nothing, since the job has no GPU" in summary.getvalue()
    return engine.full_state_dict(), engine.plan.offload, on_host and "offload activations" in kinds, says_so


def test_deepspeeds_keys_offload_on_a_gpu_and_do_nothing_without_one():
    (got, *on_gpu), _ = on_gpus(2, with_deepspeed_keys)
    (want, *on_cpu), _ = on_ranks(2, with_deepspeed_keys)
    assert (on_gpu, on_cpu) == ([("activations", "optimizer"), True, False], [(), False, True])
    torch.testing.assert_close(got, want)


def layers_held(make, pipeline):
    example = torch.randn(2, 128), torch.randn(2, 128)
    layers = [make(128, 128) for _ in range(12)]
    module = stagewise.PipelineModule(layers, 2, loss_fn=F.mse_loss, partition_method="auto", example=example)
    engine = start(module, pipeline | {"schedule": "1f1b"}, {"gradient_accumulation_steps": 16})
    return len(list(engine.module.parameters())) // 2


class SlowOnRankOne(nn.Linear):
    def forward(self, x):
        time.sleep(0.03 if dist.get_rank() else 0.01)
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "pipeline"), [(SlowOnRankOne, {}), (nn.Linear, {"memory_budget": ["8MiB", "1.3MiB"]})]
)
def test_a_slow_or_small_device_gets_fewer_layers(make, pipeline):
    assert on_gpus(2, layers_held, make, pipeline)[1] <= 4
