"""A split language model under each of the engine's features, and on its way from and to files."""

import re
from collections import OrderedDict

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from support.families import VOCAB, check_step, lora_config, padded_batches, start, step_plainly, tiny_model
from support.plain import sgd
from support.ranks import on_ranks
from support.training import MODES, assert_same
from torch import nn

import stagewise


def train(family, lora, pipeline, arguments, make_batches=padded_batches):
    model = tiny_model(family, lora, tie_word_embeddings=family != "mistral")
    alone = tiny_model(family, lora, tie_word_embeddings=family != "mistral")
    arguments = {"example": make_batches(4)[2]} | (
        arguments if "topology" in arguments else {"num_stages": 2} | arguments
    )
    check_step(start(stagewise.split(model, **arguments), pipeline), alone, make_batches(4))


@pytest.mark.filterwarnings("ignore:.*without activation checkpointing")
@pytest.mark.parametrize(
    ("pipeline", "arguments"),
    [
        (MODES["reentrant"], {}),
        ({"activation_checkpoint_interval": 2, "use_reentrant": False}, {}),
        ({"schedule": "gpipe"}, {"partition_method": [1]}),
        ({"schedule": "zb-h1"}, {"partition_method": [5]}),
        ({"schedule": "interleaved"}, {"placement": "loop"}),
        *(
            ({"schedule": name} | MODES["non-reentrant"], {"placement": "v"})
            for name in ("zb-v", "v-half", "dualpipev")
        ),
        ({"memory_budget": "1GiB"}, {"partition_method": "auto"}),
        ({"memory_budget": "1GiB"}, {"partition_method": "type:DecoderLayer"}),
    ],
)
@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("mixtral", False)])
def test_any_plan(family, lora, pipeline, arguments):
    on_ranks(2, train, family, lora, pipeline, arguments)


@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("mistral", False), ("qwen3_moe", False)])
def test_tensor_parallelism_from_the_models_plan(family, lora):
    arguments = {"topology": stagewise.PipeModelDataParallelTopology(2, 2, 1)}
    on_ranks(4, train, family, lora, MODES["non-reentrant"], arguments)


def packed_batches(count):
    """The last has nothing to learn from."""
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4]])
    rows = [batch["input_ids"][:, :7] for batch in padded_batches(count)]
    batches = [{"input_ids": i, "position_ids": positions, "labels": i.masked_fill(positions == 0, -100)} for i in rows]
    batches[-1]["labels"].fill_(-100)
    return batches


def test_packed_rows_on_replicas():
    on_ranks(4, train, "llama", False, MODES["non-reentrant"], {}, packed_batches)


def train_with_dropout(pipeline):
    model = tiny_model("gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2, tie_word_embeddings=False).eval()
    engine = start(stagewise.split(model, dist.get_world_size()), pipeline)
    return float(engine.train_batch(iter(padded_batches(4)))), engine.full_state_dict()


def test_dropout_is_on_and_the_same_on_any_split():
    (loss, one), (_, three) = (
        on_ranks(1, train_with_dropout, {})[0],
        on_ranks(3, train_with_dropout, MODES["non-reentrant"])[0],
    )
    assert_same(three, one)
    alone = tiny_model("gpt2", tie_word_embeddings=False)
    assert loss != pytest.approx(step_plainly(alone, padded_batches(4), sgd(alone.parameters())), rel=1e-5)


def train_in_least_memory(family, folder):
    def engine_with(pipeline):
        model = stagewise.split(tiny_model(family, True, vocab_size=6000), 2, example=batches[2])
        return start(model, pipeline)

    batches = [{name: tensor.repeat(1, 5) for name, tensor in batch.items()} for batch in padded_batches(4)]
    roomy = engine_with({"memory_budget": "1GiB"}).plan
    with pytest.raises(stagewise.ConfigError) as refusal:
        engine_with({"memory_budget": 1000})
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    logits = batches[2]["labels"].numel() * 6000 * 4
    assert least < logits < roomy.prediction.peak_bytes[1] / 2
    engine = engine_with({"memory_budget": least})
    engine.plan.save(folder / "plan.json")
    engine, widths = engine_with({"plan": folder / "plan.json"}), [0]
    for name, head in engine.module.named_modules():
        if name.endswith("lm_head"):
            head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    check_step(engine, tiny_model(family, True, vocab_size=6000), batches)
    return roomy.slices, engine.plan.slices, max(widths)


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_a_tight_budget_slices_the_loss(family, tmp_path):
    roomy, tight, widest = on_ranks(2, train_in_least_memory, family, tmp_path, seconds=180)[1]
    assert roomy == 1 < tight
    assert 0 < widest <= 8


def recomputed_last(schedule):
    engine = start(stagewise.split(tiny_model("llama"), 1), MODES["non-reentrant"] | {"schedule": schedule})
    return {action.blocks[-1].stop for action in engine.plan.programs[0] if action.blocks}


def test_the_head_is_recomputed_only_where_that_saves_memory():
    assert [on_ranks(1, recomputed_last, schedule)[0] for schedule in ("1f1b", "gpipe")] == [{5}, {6}]


def evaluate():
    def own_loss(logits, labels):
        return F.cross_entropy(logits[:, 0], labels[:, 3])

    batch, alone = padded_batches(1)[0], tiny_model("llama")
    want, engine = alone(**batch), start(stagewise.split(tiny_model("llama"), 2))
    loss, logits = engine.eval_batch(iter([batch]), return_logits=True, num_micro_batches=1)
    torch.testing.assert_close((loss, logits), (want.loss, want.logits if engine.is_last_stage() else None))
    engine = start(stagewise.split(tiny_model("llama"), 2, loss_fn=own_loss))
    torch.testing.assert_close(engine.eval_batch(iter([batch] * 4)), own_loss(want.logits, batch["labels"]))
    with pytest.raises(stagewise.PipelineError, match="no 'pixel_values'"):
        engine.train_batch(iter([batch | {"pixel_values": torch.ones(1)}] * 4))


def test_evaluation_and_a_loss_of_ones_own():
    on_ranks(2, evaluate)


def round_trip(folder, arguments, config):
    model = stagewise.from_pretrained(folder / "base", example=padded_batches(3)[2], **arguments)
    engine = start(model, None, config)
    engine.train_batch(iter(padded_batches(4)))
    engine.save_pretrained(folder / "tuned")
    return engine.full_state_dict()


@pytest.mark.parametrize(
    ("family", "ranks", "arguments"),
    [
        ("mixtral", 3, {"num_stages": 3}),
        ("llama", 3, {"num_stages": 3}),
        ("gpt2", 2, {"num_stages": 2, "partition_method": "auto"}),
        ("llama", 4, {"topology": stagewise.PipeModelDataParallelTopology(2, 2, 1)}),
    ],
)
def test_from_files_and_back(tmp_path, family, ranks, arguments):
    alone = tiny_model(family, tie_word_embeddings=family != "mixtral")
    for name in ("base", "tuned"):  # an earlier model in the folder is replaced
        alone.save_pretrained(tmp_path / name, max_shard_size="30KB" if name == "base" else "1GB")
    on_ranks(ranks, round_trip, tmp_path, arguments, {})
    step_plainly(alone, padded_batches(4), sgd(alone.parameters()))
    back, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values())
    assert_same(back.state_dict(), alone.state_dict(), rounding=True)


def test_an_adapter_from_files_and_back(tmp_path):
    config = lora_config(modules_to_save=["norm"], task_type="CAUSAL_LM")
    tiny_model("llama").save_pretrained(tmp_path / "base")
    on_ranks(3, round_trip, tmp_path, {"num_stages": 3, "peft_config": config}, {})
    base = tiny_model("llama")
    torch.manual_seed(0)
    alone = peft.get_peft_model(base, config)
    step_plainly(alone, padded_batches(4), sgd(alone.parameters()))
    back = peft.PeftModel.from_pretrained(tiny_model("llama"), tmp_path / "tuned")
    assert_same(back.state_dict(), alone.state_dict(), rounding=True)


def load_in_half_precision(folder):
    model = stagewise.from_pretrained(folder, 2, dtype="auto")
    batch = padded_batches(1)[0]
    logits = start(model).eval_batch(iter([batch]), return_logits=True, num_micro_batches=1)[1]
    if logits is not None:
        assert torch.equal(logits, transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch).logits)
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    return float(
        start(stagewise.from_pretrained(folder, 2), None, {"bf16": {"enabled": True}}).eval_batch(iter([batch] * 4))
    )


def test_half_precision(tmp_path):
    alone = tiny_model("llama")
    want = alone(**padded_batches(1)[0]).loss.item()
    alone.bfloat16().save_pretrained(tmp_path)
    assert on_ranks(2, load_in_half_precision, tmp_path)[0] == pytest.approx(want, rel=1e-2)


def resume_lora(folder, saves):
    torch.manual_seed(saves)
    model = stagewise.from_pretrained(folder / "base", dist.get_world_size(), lora_config())
    engine = start(model, optimizer=torch.optim.Adam)
    if saves:
        engine.train_batch(iter(padded_batches(4)))
        engine.save_checkpoint(folder / "run", exclude_frozen_parameters=True)
    else:
        engine.load_checkpoint(folder / "run")
    engine.train_batch(iter(padded_batches(4)))
    return engine.full_state_dict()


def test_a_checkpoint_without_the_frozen_weights(tmp_path):
    tiny_model("llama", vocab_size=100 * VOCAB).save_pretrained(tmp_path / "base")
    unbroken = on_ranks(2, resume_lora, tmp_path, True)[0]
    assert_same(on_ranks(3, resume_lora, tmp_path, False)[0], unbroken)
    sizes = [sum(path.stat().st_size for path in (tmp_path / name).rglob("*.safetensors")) for name in ("run", "base")]
    assert sizes[0] < sizes[1] / 10


def test_refusals(tmp_path):
    def refused(text, function, *args, **kwargs):
        with pytest.raises(stagewise.ConfigError, match=text):
            function(*args, num_stages=1, **kwargs)

    refused("pass example=", stagewise.split, tiny_model("llama").model)
    refused("pass example=", stagewise.split, nn.Linear(2, 2))
    refused("cannot be opened", stagewise.from_pretrained, tmp_path)
    tiny_model("llama").model.save_pretrained(tmp_path)
    refused("Missing keys.*'lm_head.weight'", stagewise.from_pretrained, tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)
    from_data = lora_config(init_lora_weights="eva")
    refused("initialized from the model's", stagewise.from_pretrained, tmp_path, peft_config=from_data)
    refused("differ in the files", stagewise.from_pretrained, tmp_path, model_arguments={"tie_word_embeddings": True})
    refused("'typo'", stagewise.from_pretrained, tmp_path, model_arguments={"typo": 1})
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-1])
    refused("cut short", stagewise.from_pretrained, tmp_path)


def names_of_a_sequence():
    model = nn.Sequential(OrderedDict(first=nn.Linear(2, 2), middle=nn.ReLU(), last=nn.Linear(2, 2)))
    if (got := start(stagewise.split(model, 2, loss_fn=F.mse_loss)).full_state_dict()) is not None:
        assert_same(got, model.state_dict())


def test_a_sequence_keeps_its_names():
    on_ranks(2, names_of_a_sequence)
