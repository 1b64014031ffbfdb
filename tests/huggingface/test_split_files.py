"""What a split model loads and saves is complete, and the model that was split never saves old weights."""

import copy
import io
import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support.families import check_step, lora_config, make_tokenizer, padded_batches, start, step_plainly, tiny_model
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same
from transformers import AutoModelForCausalLM

import stagewise


def stepped(module):
    engine = start(module)
    engine.train_batch(iter(padded_batches(4)))
    return engine


def stepped_plainly(model):
    step_plainly(model, padded_batches(4), sgd(model.parameters()))
    return model


def use_the_original(folder, lora):
    model = tiny_model("llama", lora)
    engine = start(stagewise.split(model, 2))
    copy.deepcopy(model).state_dict()  # nothing is old yet
    engine.save_checkpoint(folder / "run")
    engine.train_batch(iter(padded_batches(4)))
    ways = [model.state_dict, lambda: torch.save(model, io.BytesIO()), lambda: model(**padded_batches(1)[0])]
    for way in (*ways, lambda: model.save_pretrained(folder / "old"), model.base_model.state_dict):
        with pytest.raises(stagewise.ConfigError, match=r"engine\.save_pretrained"):
            way()
    if (state := engine.full_state_dict()) is not None:
        model.load_state_dict(state)
        assert_same(model.state_dict(), state)
    engine.load_checkpoint(folder / "run")
    with pytest.raises(stagewise.ConfigError, match="was split"):
        model.state_dict()
    if state is not None:
        model.save_pretrained(folder / "new", state_dict=state)


@pytest.mark.parametrize("lora", [False, True])
def test_the_original_model_gives_no_old_weights(tmp_path, lora):
    on_ranks(2, use_the_original, tmp_path, lora)
    assert not list((tmp_path / "old").glob("*.safetensors"))
    folder = tmp_path / "new"
    back = (
        peft.PeftModel.from_pretrained(tiny_model("llama"), folder)
        if lora
        else AutoModelForCausalLM.from_pretrained(folder)
    )
    assert_same(back.state_dict(), stepped_plainly(tiny_model("llama", lora)).state_dict(), rounding=True)


def train_from(folder, out, **arguments):
    stepped(stagewise.from_pretrained(folder, 2, **arguments)).save_pretrained(out)


def split_from(folder, out, **arguments):
    stepped(stagewise.split(AutoModelForCausalLM.from_pretrained(folder, **arguments), 2)).save_pretrained(out)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ("adapter", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("adapter", {"trainable_token_indices": [3, 4, 5]}),
        ("base", {}),
    ],
)
def test_a_saved_adapter_is_trained_further(tmp_path, place, settings):
    def load(folder):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    tiny_model("llama").save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora_config(**settings))
    if not settings:  # an adapter may bring embeddings of its own
        adapted.get_input_embeddings().weight.data += 0.1
    stepped_plainly(adapted).save_pretrained(tmp_path / place, save_embedding_layers=not settings)
    on_ranks(2, train_from, tmp_path / place, tmp_path / "out")
    assert_same(load(tmp_path / "out").state_dict(), stepped_plainly(adapted).state_dict(), rounding=True)


def test_adapters_that_cannot_be_loaded(tmp_path):
    def refused(text, changes, **arguments):
        file.write_text(json.dumps(config | changes))
        with pytest.raises(stagewise.ConfigError, match=text):
            stagewise.from_pretrained(tmp_path / "adapter", 1, **arguments)

    tiny_model("llama").save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, lora_config(target_modules=["q_proj", "v_proj"])).save_pretrained(tmp_path / "adapter")
    config = json.loads((file := tmp_path / "adapter" / "adapter_config.json").read_text())
    refused("already has an adapter", {}, peft_config=lora_config())
    refused("names no base model", {"base_model_name_or_path": None})
    refused("is an adapter.*cannot be opened", {"base_model_name_or_path": str(tmp_path / "gone")})
    refused("does not match", {"r": 3})
    refused("Unexpected keys", {"target_modules": ["q_proj"]})
    refused("Missing keys", {"target_modules": ["q_proj", "k_proj", "v_proj"]})


def train_own_code(train, folder, out):
    arguments = {"trust_remote_code": True}
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder.parent / f"modules{dist.get_rank()}")
    train(folder, out, **{"model_arguments": arguments} if train is train_from else arguments)
    back = AutoModelForCausalLM.from_pretrained(out, **arguments)
    return type(back).__name__, back.state_dict(), back.generation_config.temperature


@pytest.mark.parametrize("train", [train_from, split_from])
def test_code_tokenizer_processor_and_generation_files_are_saved(tmp_path, train):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny_model("llama").save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    names = {"AutoConfig": "settings.Own", "AutoModelForCausalLM": "network.Net"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own", "auto_map": names}
    copied = {"preprocessor_config.json": '{"size": 3}', "custom_generate/generate.py": "def generate(model): ...\n"}
    files = {
        "config.json": json.dumps(config),
        "generation_config.json": '{"temperature": 0.6}',  # with no sampling, which Transformers refuses to save
        "settings.py": "import transformers\nclass Own(transformers.LlamaConfig):\n    model_type = 'own'\n",
        "network.py": "import transformers\nfrom .settings import Own\n"
        "class Net(transformers.LlamaForCausalLM):\n    config_class = Own\n",
    }
    (base / "custom_generate").mkdir()
    for name, text in (files | copied).items():
        (base / name).write_text(text)
    kind, state, temperature = on_ranks(2, train_own_code, train, base, out)[0]
    assert (kind, temperature) == ("Net", 0.6)
    assert_same(state, stepped_plainly(tiny_model("llama")).state_dict(), rounding=True)
    assert {name: (out / name).read_text() for name in copied} == copied
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out).chat_template == make_tokenizer().chat_template


def save_compiled(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    blocks = model.model.layers
    blocks[0], blocks[3].mlp = torch.compile(blocks[0], backend="eager"), torch.compile(blocks[3].mlp, backend="eager")
    blocks[1].mlp.act_fn.compile(backend="eager")
    model.compile(backend="eager")
    engine = start(stagewise.split(model, 2))
    model.generation_config = transformers.GenerationConfig(max_new_tokens=7)
    with torch.compiler.set_stance("force_eager"):  # the names are at issue, and tracing is slow
        check_step(engine, tiny_model("llama"), padded_batches(4))
    engine.save_pretrained(folder / "out")


def test_compiled_layers_and_the_scripts_own_files(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    make_tokenizer("changed").save_pretrained(tmp_path / "out")
    on_ranks(2, save_compiled, tmp_path)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(back.state_dict(), stepped_plainly(tiny_model("llama")).state_dict(), rounding=True)
    assert back.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "changed"


def save_quantized(folder, bits, adapters):
    def load(name, **arguments):
        return AutoModelForCausalLM.from_pretrained(folder / name, use_kernels=False, **arguments)

    quantized = {"quantization_config": transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})}
    model, batch = load("base", **quantized), padded_batches(1)[0]
    if adapters == "peft":
        model = peft.get_peft_model(model, lora_config())
    elif adapters == "transformers":
        model.add_adapter(lora_config())
    engine = stepped(stagewise.split(model, 2))
    logits = engine.eval_batch(iter([batch]), return_logits=True, num_micro_batches=1)[1]
    engine.save_pretrained(folder / "out")
    if logits is not None:
        back = peft.PeftModel.from_pretrained(load("base", **quantized), folder / "out") if adapters else load("out")
        with torch.no_grad():
            torch.testing.assert_close(back(**batch, use_cache=False).logits, logits)


@pytest.mark.parametrize(("bits", "adapters"), [(8, None), (4, None), (8, "peft"), (4, "transformers")])
def test_quantized_weights(tmp_path, bits, adapters):
    tiny_model("llama", hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=2).save_pretrained(
        tmp_path / "base"
    )
    on_ranks(2, save_quantized, tmp_path, bits, adapters)
