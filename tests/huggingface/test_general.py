"""Models that the general splitter takes: how `split` chooses it, and the way from files and back."""

import copy
import json
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file, save_model
from support.families import VOCAB, check_step, lora_config, padded_batches, start, step_plainly, tiny_model
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same
from torch import nn

import stagewise
from stagewise.checkpointer.tensor_files import TensorFile


def own_loss(model, batch):
    return model(**batch).loss


def step_alone(model, batches, compute_loss=own_loss):
    optimizer, total = sgd(model.train().parameters()), 0.0
    for batch in batches:
        (loss := compute_loss(model, batch) / len(batches)).backward()
        total += loss.item()
    optimizer.step()
    return total


def check(split, alone, batches, compute_loss=own_loss):
    engine = start(split)
    assert float(engine.train_batch(iter(batches))) == pytest.approx(step_alone(alone, batches, compute_loss), rel=1e-5)
    if (got := engine.full_state_dict()) is not None:
        assert_same(got, alone.state_dict(), rounding=True)
    return engine


ADAPTERS = {
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "p-tuning": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "adalora": lambda: peft.AdaLoraConfig(task_type="CAUSAL_LM", init_r=3, target_r=2, total_step=9),
}


def train_adapter(kind, folder):
    def adapted():
        base = tiny_model("llama")
        torch.manual_seed(0)
        return peft.get_peft_model(base, ADAPTERS[kind]())

    alone, batches = adapted(), padded_batches(4)
    engine = start(stagewise.split(adapted(), 2))
    # Behind a learned prompt, the first token is predicted too.
    want = step_plainly(alone, batches, sgd(alone.parameters()), shifts=kind in ("prefix", "adalora"))
    assert float(engine.train_batch(iter(batches))) == pytest.approx(want, rel=1e-5)
    if (got := engine.full_state_dict()) is not None:
        assert_same(got, alone.state_dict(), rounding=True)
    engine.save_pretrained(folder)
    back = peft.PeftModel.from_pretrained(tiny_model("llama"), folder)
    ids = batches[0]["input_ids"]
    torch.testing.assert_close(back(ids).logits, alone.eval()(ids).logits)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_with_a_forward_pass_of_their_own(kind, tmp_path):
    on_ranks(2, train_adapter, kind, tmp_path)


def label_first_tokens(batches):
    return [batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)} for batch in batches]


def train_with_layerdrop(family, key, shifts):
    model, alone = (tiny_model(family, **{key: 1e-12}) for _ in range(2))
    model.config.layerdrop, batches = 1e-12, label_first_tokens(padded_batches(4))
    engine = start(stagewise.split(model, 2))
    want = step_plainly(alone, batches, sgd(alone.parameters()), shifts)
    assert float(engine.train_batch(iter(batches))) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "key", "shifts"), [("opt", "layerdrop", True), ("bart", "decoder_layerdrop", False)]
)
def test_layerdrop_counts_the_labels_that_the_loss_counts(family, key, shifts):
    on_ranks(2, train_with_layerdrop, family, key, shifts)


def use_a_replayed_language_model(folder):
    def loss_fn(logits, labels):
        return F.mse_loss(logits[:, -1, 0], labels["score"])

    alone, batches = tiny_model("gemma4_text"), padded_batches(4)
    scored = [batch | {"labels": {"score": torch.rand(2)}} for batch in batches]

    def compute_loss(model, batch):
        return loss_fn(model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits, batch["labels"])

    check(stagewise.split(tiny_model("gemma4_text"), 2, loss_fn=loss_fn), copy.deepcopy(alone), scored, compute_loss)
    engine = start(stagewise.from_pretrained(folder, 2, partition_method="auto", example=batches[2]))
    logits = engine.eval_batch(iter([{"input_ids": batches[0]["input_ids"]}]), compute_loss=False, num_micro_batches=1)
    if engine.is_last_stage():
        torch.testing.assert_close(logits, [alone(batches[0]["input_ids"]).logits])
    masked = [batch | {"labels": batch["input_ids"], "completion_mask": batch["labels"] != -100} for batch in batches]
    check_step(engine, alone, batches, masked)
    with pytest.raises(stagewise.PipelineError, match="no 'labels'"):
        engine.train_batch(iter([{"input_ids": batches[0]["input_ids"]}] * 4))


def test_a_replayed_language_model_takes_the_same_batches_and_losses(tmp_path):
    tiny_model("gemma4_text").save_pretrained(tmp_path)
    on_ranks(2, use_a_replayed_language_model, tmp_path)


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": VOCAB}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def tiny_resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(4, 3, 16, 16))  # so that the running statistics are not the initial ones
    return model


def tiny_llava():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=8)
    text = transformers.LlamaConfig(**sizes, vocab_size=VOCAB)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    return transformers.LlavaForConditionalGeneration(config)


def images():
    generator = torch.Generator().manual_seed(1)
    pixels = [torch.randn(2, 3, size, 32, generator=generator) for size in (32, 40, 48, 32)]
    return [{"pixel_values": each, "labels": torch.tensor([0, 2])} for each in pixels]


def captions():
    batches = padded_batches(4)
    for batch in batches:
        batch["input_ids"][:, 2], batch["pixel_values"] = 1, torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
    return batches


KINDS = {
    "t5": (tiny_t5, lambda: padded_batches(4), transformers.AutoModelForSeq2SeqLM),
    "resnet": (tiny_resnet, images, transformers.ResNetForImageClassification),
    "llava": (tiny_llava, captions, transformers.AutoModelForImageTextToText),
}


def round_trip(kind, folder, is_on_meta):
    make, batches, auto_class = KINDS[kind]
    alone, read, original = make(), [], TensorFile.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFile, "read_into", lambda *call: read.append(call[2]) or original(*call))
        if is_on_meta:
            with torch.device("meta"):
                empty = type(alone)(copy.deepcopy(alone.config))
            split = stagewise.split(empty, 2, example=batches()[0], weights=folder / "base")
        else:
            split = stagewise.from_pretrained(folder / "base", 2, auto_class=auto_class, example=batches()[0])
    own = {*split.parameters(), *split.buffers()}
    assert 0 < sum(each.numel() for each in read if each.is_floating_point()) <= sum(map(torch.numel, own))
    check(split, alone, batches()).save_pretrained(folder / "tuned")
    back, report = auto_class.from_pretrained(folder / "tuned", output_loading_info=True)
    assert not any(report.values())
    assert_same(back.state_dict(), alone.state_dict(), rounding=True)


@pytest.mark.parametrize("is_on_meta", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_any_class_from_files_and_back(kind, is_on_meta, tmp_path):
    KINDS[kind][0]().save_pretrained(tmp_path / "base", max_shard_size="4KB")
    (tmp_path / "base" / "preprocessor_config.json").write_text("{}")
    on_ranks(2, round_trip, kind, tmp_path, is_on_meta)
    assert (tmp_path / "tuned" / "generation_config.json").exists() == (kind != "resnet")
    assert (tmp_path / "tuned" / "preprocessor_config.json").exists() != is_on_meta
    stored = [name for file in (tmp_path / "tuned").glob("*.safetensors") for name in load_file(file)]
    index = json.loads((tmp_path / "base" / "model.safetensors.index.json").read_text())
    assert sorted(stored) == sorted(index["weight_map"])


def save_with_a_wrong_renaming(folder):
    def rename(_model, state):
        return {f"wrong.{name}": tensor for name, tensor in state.items()}

    engine = start(stagewise.split(tiny_t5(), 2, example=padded_batches(1)[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.core_model_loading.revert_weight_conversion", rename)
        engine.save_pretrained(folder)


def test_names_that_would_not_load_are_not_saved(tmp_path):
    on_ranks(2, save_with_a_wrong_renaming, tmp_path)
    assert_same(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).state_dict(), tiny_t5().state_dict())


def train_a_new_head(folder, has_lora):
    auto_class, settings = transformers.AutoModelForSequenceClassification, {"num_labels": 3}
    batches = [batch | {"labels": torch.tensor([0, 2])} for batch in padded_batches(4)]
    config = lora_config(task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=True) if has_lora else None
    torch.manual_seed(0)
    alone = auto_class.from_pretrained(folder / "base", **settings)
    alone = peft.get_peft_model(alone, config) if has_lora else alone
    torch.manual_seed(0 if has_lora else dist.get_rank())  # the head is on rank 1
    arguments = {"auto_class": auto_class, "example": batches[0], "model_arguments": settings}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        split = stagewise.from_pretrained(folder / "base", 2, config, **arguments)
    assert any("newly initialized" in str(w.message) and "score" in str(w.message) for w in caught) != dist.get_rank()
    check(split, alone, batches).save_pretrained(folder / "tuned")
    back = auto_class.from_pretrained(folder / ("base" if has_lora else "tuned"), **settings)
    back = peft.PeftModel.from_pretrained(back, folder / "tuned") if has_lora else back
    want = alone(**batches[0])
    torch.testing.assert_close(back(**batches[0]).logits, want.logits)
    again = start(stagewise.from_pretrained(folder / "tuned", 2, **arguments))
    torch.testing.assert_close(again.eval_batch(iter(batches[:1] * 4)), want.loss)


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_new_head_is_what_transformers_draws_on_rank_0(has_lora, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    on_ranks(2, train_a_new_head, tmp_path, has_lora)


def resize_a_head(folder):
    def load(auto_class=transformers.AutoModelForImageClassification, **settings):
        return stagewise.from_pretrained(
            folder, 2, auto_class=auto_class, example=images()[0], model_arguments=settings
        )

    for text, arguments in {
        r"has shape \[3, 8\].*ignore_mismatched_sizes": {"num_labels": 5},
        "not a causal language model.*auto_class": {"auto_class": None},
        "must be a model class": {"auto_class": "AutoModel"},
    }.items():
        with pytest.raises(stagewise.ConfigError, match=text):
            load(**arguments)
    settings = {"num_labels": 5, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)
    alone = transformers.AutoModelForImageClassification.from_pretrained(folder, **settings)
    torch.manual_seed(0)
    check(load(**settings), alone, images())


def test_a_head_of_another_size(tmp_path):
    tiny_resnet().save_pretrained(tmp_path)
    on_ranks(2, resize_a_head, tmp_path)


class Handwritten(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.table, self.recurrent = nn.Embedding(VOCAB, width), nn.GRU(width, width, batch_first=True)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(3))
        self.head, self.unused = nn.Linear(width, VOCAB, bias=False), nn.Parameter(torch.ones(2))
        self.head.weight = self.table.weight

    def forward(self, ids):
        hidden = self.recurrent(self.table(ids))[0].flatten(0, 1)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.head(hidden)


def token_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]), batch["labels"].flatten())


def split_from(weights, device="meta", width=8):
    with torch.device(device):
        model = Handwritten(width)
    return stagewise.split(model, 2, example=padded_batches(1)[0], compute_loss=token_loss, weights=weights)


def handwritten_round_trip(folder):
    torch.manual_seed(0)
    alone = Handwritten()
    check(split_from(folder / "one.safetensors"), alone, padded_batches(4), token_loss).save_pretrained(folder / "out")
    for device in ("meta", "cpu"):
        if (got := start(split_from(folder / "out", device)).full_state_dict()) is not None:
            assert_same(got, alone.state_dict(), rounding=True)


def test_a_handwritten_model_from_files_and_back(tmp_path):
    torch.manual_seed(0)
    save_model(Handwritten(), tmp_path / "one.safetensors")
    on_ranks(2, handwritten_round_trip, tmp_path)
    stored = [name for file in (tmp_path / "out").glob("*.safetensors") for name in load_file(file)]
    assert sorted(stored) == sorted(Handwritten().state_dict().keys() - {"head.weight"})


def refuse_weights(folder):
    def refused(text, function, *args, **kwargs):
        with pytest.raises((stagewise.ConfigError, stagewise.PipelineError), match=text):
            function(*args, **kwargs)

    refused("Missing keys: 'unused'.*Unexpected keys: 'extra'", split_from, folder / "keys.safetensors")
    refused(r"'table.weight' has shape \[67, 8\], but the model needs \[67, 4\]", split_from, folder / "good", width=4)
    refused("does not exist", split_from, folder / ("gone" if dist.get_rank() else "good"))
    refused("Give one of them", split_from, folder)
    refused("differ in the files", split_from, folder / "untied.safetensors")
    refused("meta device. Pass weights=", split_from, None)
    with torch.device("meta"):
        model = Handwritten()
        model.register_buffer("mask", torch.ones(2), persistent=False)
    arguments = {"example": padded_batches(1)[0], "compute_loss": token_loss, "weights": folder / "good"}
    refused("'mask' is on the meta device", stagewise.split, model, 2, **arguments)


def test_weights_that_do_not_match_are_refused_on_every_rank(tmp_path):
    state = {name: tensor.clone() for name, tensor in Handwritten().state_dict().items()}
    (tmp_path / "good").mkdir()
    save_file(state, tmp_path / "good" / "any-name.safetensors")
    save_file(state | {"head.weight": -state["head.weight"]}, tmp_path / "untied.safetensors")
    state["extra"] = state.pop("unused")
    save_file(state, tmp_path / "keys.safetensors")
    on_ranks(2, refuse_weights, tmp_path)


def train_a_diffusion_model(folder):
    import diffusers

    class Transformer(diffusers.Transformer2DModel, diffusers.loaders.PeftAdapterMixin):
        pass

    def make():
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "cross_attention_dim": 8}
        return Transformer(**sizes, in_channels=4, norm_num_groups=2)

    def compute_loss(model, batch):
        return model(*batch).sample.square().mean()

    alone, batches = make(), [(torch.randn(2, 4, 4, size), torch.randn(2, 3, 8)) for size in (4, 6, 2, 4)]
    if dist.get_rank() == 0:
        alone.save_pretrained(folder)
    dist.barrier()
    with torch.device("meta"):
        empty = make()
    empty.enable_gradient_checkpointing()
    split = stagewise.split(empty, 2, example=batches[0], compute_loss=compute_loss, weights=folder)
    assert (split.activation_checkpoint_interval, empty.is_gradient_checkpointing) == (1, False)
    check(split, alone, batches, compute_loss).save_pretrained(folder)
    assert_same(diffusers.Transformer2DModel.from_pretrained(folder).state_dict(), alone.state_dict(), rounding=True)

    adapted, alone = make(), make()
    for model in (adapted, alone):
        torch.manual_seed(0)
        model.add_adapter(lora_config(target_modules=["to_q"]))
    split = stagewise.split(adapted, 2, example=batches[0], compute_loss=compute_loss)
    check(split, alone, batches, compute_loss).save_pretrained(folder / "lora")
    assert_same(
        load_file(next((folder / "lora").glob("*.safetensors"))), peft.get_peft_model_state_dict(alone), rounding=True
    )


def test_a_diffusers_model_from_files_and_back(tmp_path):
    on_ranks(2, train_a_diffusion_model, tmp_path)


def train_two_models():
    def make():
        return nn.ModuleDict({"teacher": tiny_model("gpt2").requires_grad_(False), "student": tiny_t5()})

    def compute_loss(models, batch):
        teacher, student = models["teacher"](batch["input_ids"]), models["student"](**batch)
        caches.append(teacher.past_key_values)
        return F.mse_loss(student.logits, teacher.logits)

    caches, models = [], make()
    models["student"].activation_checkpointing_enable({"use_reentrant": True})
    split = stagewise.split(models, 2, example=padded_batches(1)[0], compute_loss=compute_loss)
    assert split.activation_checkpoint_interval == 1
    caches.clear()
    start(split).eval_batch(iter(padded_batches(4)))
    assert all(cache is None for cache in caches)
    assert models["teacher"].config.use_cache
    models = make()
    models["student"].activation_checkpointing_enable({"use_reentrant": True})
    split = stagewise.split(models, 2, example=padded_batches(1)[0], compute_loss=compute_loss)
    check(split, make(), padded_batches(4), compute_loss)


def test_models_in_a_dict_lose_their_checkpointing_and_caches():
    on_ranks(2, train_two_models)


class Residual(nn.Sequential):
    def forward(self, values):
        return {"loss": (values + super().forward(values)).square().mean()}


def train_a_sequence_with_its_own_forward():
    model = Residual(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    alone, batches = copy.deepcopy(model), [{"values": torch.randn(2, 4)} for _ in range(4)]
    check(stagewise.split(model, 2, example=batches[0]), alone, batches, lambda model, batch: model(**batch)["loss"])


def test_a_sequence_with_its_own_forward():
    on_ranks(2, train_a_sequence_with_its_own_forward)


def test_refusals():
    def refused(text, model, **arguments):
        with pytest.raises(stagewise.ConfigError, match=text):
            stagewise.split(model, **arguments)

    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    hooked, topology = tiny_t5(), stagewise.PipeModelDataParallelTopology(1, 2, 1)
    add_hook_to_module(hooked.lm_head, AlignDevicesHook("cpu"))
    refused("'t5.lm_head' has a hook from device_map", nn.ModuleDict({"t5": hooked}), num_stages=1)
    refused("takes an nn.Module", [nn.Linear(2, 2)], num_stages=1)
    refused("pass example=", tiny_t5(), num_stages=1)
    refused("loss_fn cannot be used", tiny_t5(), num_stages=1, example={}, loss_fn=F.mse_loss)
    refused("would not be trained", tiny_model("opt", layerdrop=0.1), num_stages=1, loss_fn=nn.Bilinear(1, 1, 1))
    refused("Pass tensor_parallel", tiny_t5(), topology=topology, example={})


def test_a_plain_model_needs_no_hugging_face_library(tmp_path):
    script = f"""
import sys, torch, stagewise
model = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
split = stagewise.split(model, 1, example=torch.ones(2), compute_loss=lambda m, x: m[1](m[0](x)).sum())
stagewise.initialize(model=split, config={{"train_batch_size": 1}})[0].save_pretrained({str(tmp_path)!r})
assert sys.modules.keys().isdisjoint(["transformers", "peft", "diffusers"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
