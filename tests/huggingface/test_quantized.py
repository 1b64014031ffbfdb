"""Quantizing while loading, and adapters that start from the weights, against Transformers and PEFT in one process."""

from unittest import mock

import peft
import pytest
import torch
import transformers
from support.families import padded_batches, start, step_plainly, tiny_model
from support.plain import sgd
from support.ranks import on_ranks

import stagewise
from stagewise.profiling.benchmark import LayerBenchmark

QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True},
}
SIZES = {"llama": {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}, "gpt2": {"n_embd": 64}}


def saved(folder, family="llama"):
    tiny_model(family, **SIZES[family]).save_pretrained(folder / "plain")
    return folder / "plain"


def quantization(name):
    return transformers.BitsAndBytesConfig(**QUANTIZATIONS[name]) if name else None


def loaded(folder, name=None, kind=transformers.AutoModelForCausalLM, **arguments):
    arguments |= {"quantization_config": quantization(name)} if name else {}
    model = kind.from_pretrained(folder, device_map="cpu", **arguments)
    for part in model.modules():
        part.support_avx512bf16_for_cpu = False  # a kernel for inference only
    return model


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | changes)


def train(folder, name, options, arguments, output):
    torch.manual_seed(1)
    arguments = arguments | ({"example": padded_batches(1)[0]} if arguments else {})
    module = stagewise.from_pretrained(folder, 2, lora(**options), quantization_config=quantization(name), **arguments)
    engine = start(module)
    engine.save_pretrained(output / "start")
    losses = [float(engine.train_batch(iter(padded_batches(4)))) for _ in range(2)]
    engine.save_pretrained(output / "end")
    return losses


def check_against_peft(base, output, losses):
    """PEFT continues from the saved initial adapter, and must end at the saved final one."""
    alone = peft.PeftModel.from_pretrained(base, output / "start", is_trainable=True)
    optimizer = sgd(each for each in alone.parameters() if each.requires_grad)
    assert [step_plainly(alone, padded_batches(4), optimizer) for _ in range(2)] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(peft.load_peft_weights(output / "end"), peft.get_peft_model_state_dict(alone), **CLOSE)


CLOSE = {"rtol": 1e-3, "atol": 1e-5}


@pytest.mark.parametrize(
    ("family", "name", "is_stored", "arguments"),
    [
        ("llama", "nf4", False, {}),
        ("llama", "nf4", True, {"partition_method": "auto"}),
        ("llama", "int8", True, {}),
        ("gpt2", "fp4", False, {"blocks": ["base_model.model.transformer.h.*"]}),
        ("gpt2", "int8", False, {"partition_method": "auto"}),
        ("llama", "int8", False, {"blocks": ["base_model.model.model.layers.*"]}),
    ],
)
def test_qlora_equals_one_process(tmp_path, family, name, is_stored, arguments):
    folder = plain = saved(tmp_path, family)
    if is_stored:
        loaded(plain, name).save_pretrained(folder := tmp_path / "quantized")
    losses = on_ranks(2, train, folder, None if is_stored else name, {}, arguments, tmp_path, seconds=120)[0]
    check_against_peft(loaded(plain, name), tmp_path, losses)


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("llama", None, {"use_dora": True, "init_lora_weights": False}),
        ("llama", "nf4", {"use_dora": True}),
        ("gpt2", None, {"init_lora_weights": "pissa", "use_dora": True}),
        ("llama", None, {"init_lora_weights": "olora", "use_rslora": True}),
    ],
)
def test_an_adapter_starts_from_the_weights_as_in_peft(tmp_path, family, name, options):
    folder = saved(tmp_path, family)
    losses = on_ranks(2, train, folder, name, options, {}, tmp_path, seconds=120)[0]
    torch.manual_seed(1)
    fresh = peft.get_peft_model_state_dict(peft.get_peft_model(loaded(folder, name), lora(**options)))
    got = peft.load_peft_weights(tmp_path / "start")
    # A singular vector's sign is arbitrary, and Transformers draws random numbers while it loads.
    same = [key for key in fresh if "magnitude" in key] if options.get("init_lora_weights", True) is True else fresh
    if options.get("init_lora_weights") is not False:
        torch.testing.assert_close(
            {key: got[key].abs() for key in same}, {key: fresh[key].abs() for key in same}, **CLOSE
        )
    check_against_peft(loaded(folder, name), tmp_path, losses)


def resume_pissa(folder, output):
    def loss_of(module):
        return float(start(module).eval_batch(iter(padded_batches(4))))

    options, nf4 = {"init_lora_weights": "pissa", "r": 8}, quantization("nf4")
    first = loss_of(stagewise.from_pretrained(folder, 2, lora(**options), quantization_config=nf4))
    engine = start(stagewise.from_pretrained(folder, 2, lora(**options), quantization_config=nf4))
    engine.train_batch(iter(padded_batches(4)))
    engine.save_pretrained(output)
    trained = float(engine.eval_batch(iter(padded_batches(4))))
    return first, trained, loss_of(stagewise.from_pretrained(output, 2, quantization_config=nf4))


def test_pissa_quantizes_the_residual_and_loads_again(tmp_path):
    folder = saved(tmp_path)
    first, trained, again = on_ranks(2, resume_pissa, folder, tmp_path / "adapter", seconds=120)[0]
    # PEFT's own recipe: decompose, save the residual model, and load that quantized.
    model = peft.get_peft_model(loaded(folder), lora(init_lora_weights="pissa", r=8))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.unload().save_pretrained(tmp_path / "residual")
    alone = peft.PeftModel.from_pretrained(
        loaded(tmp_path / "residual", "nf4"), tmp_path / "initial", is_trainable=True
    )
    assert first == pytest.approx(step_plainly(alone, padded_batches(4), sgd(alone.parameters())), rel=1e-4)
    assert again == trained != first


def refused(folder, arguments):
    with pytest.raises(stagewise.ConfigError) as error:
        start(stagewise.from_pretrained(folder, 1, **arguments))
    return str(error.value)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"quantization_config": "4bit"}, "must be a transformers.BitsAndBytesConfig"),
        ({"quantization_config": transformers.BitsAndBytesConfig()}, "quantizes nothing"),
        ({"quantization_config": quantization("nf4"), "peft_config": lora(init_lora_weights="olora")}, "Use PiSSA"),
    ],
)
def test_refusals(tmp_path, arguments, text):
    assert text in on_ranks(1, refused, saved(tmp_path), arguments)[0]


def distinct_layers(folder, name):
    arguments = {"partition_method": "auto", "example": padded_batches(1)[0], "quantization_config": quantization(name)}
    with mock.patch.object(LayerBenchmark, "measure", autospec=True, side_effect=LayerBenchmark.measure) as measure:
        start(stagewise.from_pretrained(folder, 1, lora(), **arguments))
    return measure.call_count


@pytest.mark.parametrize("name", [None, "nf4", "int8"])
def test_equal_blocks_with_adapters_are_profiled_once(tmp_path, name):
    # The embedding, the first block, whose input has no gradient, the other blocks, the head and the loss.
    assert on_ranks(1, distinct_layers, saved(tmp_path), name)[0] == 5
