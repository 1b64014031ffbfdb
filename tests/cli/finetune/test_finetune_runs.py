"""How a run of `stagewise finetune` starts, resumes and fails. The ranks are real, but no launcher starts them."""

import argparse
import contextlib
import io
import json
import re
import shutil
import warnings
from datetime import datetime
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support.families import TEMPLATE, make_tokenizer, tiny_model
from support.ranks import on_ranks

from stagewise import ConfigError
from stagewise.cli.finetune import add_arguments
from stagewise.cli.finetune import job as jobs
from stagewise.cli.finetune.files import HELD_BACK
from stagewise.cli.finetune.training import Training

OLD = Path(__file__).parents[2] / "fixtures" / "finetune-format-1"
OLD_OPTIONS = "--steps=4 --save-every=2 --batch=2 --validation=3 --lr=0.01"
IDS = torch.tensor([[4, 5, 7, 8, 6]])


def prepare(folder, options, model="base", data="data.jsonl"):
    add_arguments(parser := argparse.ArgumentParser())
    words = [folder / model, folder / data, "--stages=2", f"--out={folder / 'out'}", *options.split()]
    return jobs.prepare(parser.parse_args(map(str, words)))


def train(job):
    """What it prints, with its warnings and its error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            training = Training(job)
            training.write_validation_rows()
            training.run()
        except ConfigError as error:
            print(f"error: {error}")
    return out.getvalue() + "".join(f"warning: {each.message}\n" for each in caught if each.category is RuntimeWarning)


def finetune(*arguments, **more):
    return on_ranks(2, train, prepare(*arguments, **more))[0]


def losses(said):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", said)]


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    make_tokenizer("{{ 'cat' if strftime_now('%Y') == '2001' else 'dog' }} " + TEMPLATE).save_pretrained(
        tmp_path / "base"
    )
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sees a dog"}]
    (tmp_path / "data.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 8)
    return tmp_path


def test_a_resumed_run_keeps_its_date_and_takes_a_new_rate(folder, monkeypatch, capsys):
    class Earlier(datetime):
        @classmethod
        def now(cls):
            return cls(2001, 1, 1)

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "datetime", Earlier)
        first = finetune(folder, "--steps=2 --batch=2 --lr=1e-2")
    assert "  context  'cat user the cat <end> assistant'\n  learned  'sees a dog <end>'" in capsys.readouterr().out
    second = finetune(folder, "--steps=4 --lr=1e-12")
    assert "--steps from 2 to 4, --lr from 0.01 to 1e-12" in capsys.readouterr().out
    assert "Resuming from step 2" in second
    assert "warning" not in second
    assert losses(first)[0] > losses(first)[-1] == losses(second)[-1]
    assert "error: " in (third := finetune(folder, "--steps=3"))
    assert "at step 4, past the 3" in third


@pytest.mark.parametrize("options", ["--steps=3", "--steps=999 --lora=2"])
def test_a_run_with_no_update_fails_and_leaves_nothing_to_resume(folder, options):
    model = tiny_model("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.inf
    model.save_pretrained(folder / "base")
    assert re.search("error: .* made no update.* not finite", finetune(folder, f"{options} --batch=1 --save-every=1"))
    assert not list((folder / "out").rglob("*.safetensors"))


@pytest.mark.parametrize("place", ["adapter", "base"], ids=["alone, with no tokenizer", "beside its model"])
def test_an_adapter_goes_on_training(folder, place):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    plain = base(IDS).logits
    (adapted := peft.get_peft_model(base, config)).save_pretrained(folder / place)
    transformers.GenerationConfig(eos_token_id=0, max_length=77).save_pretrained(folder / place)
    (folder / "base" / "preprocessor_config.json").write_text('{"size": 7}')
    expected = adapted(IDS).logits
    assert not torch.allclose(plain, expected, atol=1e-3)
    with pytest.raises(ConfigError, match="not of rank 2"):
        prepare(folder, "--lora=2", model=place)
    assert "Saved the adapter" in finetune(folder, "--steps=1 --batch=1 --lr=1e-9", model=place)
    torch.testing.assert_close(logits(folder / "out"), expected)
    assert transformers.GenerationConfig.from_pretrained(folder / "out").max_length == 77
    assert (folder / "out" / "preprocessor_config.json").read_text() == '{"size": 7}'
    said = finetune(folder, "--steps=3 --lora=3 --lr=1e-2", model=place)
    assert "Resuming from step 1" in said
    assert losses(said)[-1] < losses(said)[0]


@pytest.fixture
def old(tmp_path):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True)
    record = tmp_path / "out" / "finetune.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"model": str((tmp_path / "base").resolve())}))
    return tmp_path


def test_a_folder_of_the_first_format_ends_as_its_run_would_have(old, capsys):
    said = finetune(old, OLD_OPTIONS)
    assert "An earlier version" in capsys.readouterr().out
    assert "Resuming from step 2" in said
    assert losses(said) == pytest.approx([3.7842, 3.7324], abs=2e-4)
    assert "Resuming from step 4" in finetune(old, OLD_OPTIONS + " --steps=5")


@pytest.mark.parametrize("change", [("line 1", "line 9"), ('"text"', '"other"')])
def test_such_a_folder_refuses_other_data(old, change):
    (old / "data.jsonl").write_text((OLD / "data.jsonl").read_text().replace(*change))
    with pytest.raises(ConfigError, match="another text"):
        prepare(old, OLD_OPTIONS)


def test_a_model_that_needs_the_general_splitter(folder):
    tiny_model("gemma3n_text").save_pretrained(folder / "base")
    with pytest.raises(ConfigError, match="Leave --pack out"):
        prepare(folder, "--pack")
    first, last = losses(finetune(folder, "--steps=4 --save-every=4 --batch=2 --validation=1 --lr=0.01"))
    assert last < first

    row = json.loads((folder / "out" / HELD_BACK).read_text())
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    loss = saved(**{name: torch.tensor([values]) for name, values in row.items()}).loss
    assert loss.item() == pytest.approx(last, abs=1e-4)


def test_such_a_model_must_shift_its_labels(folder):
    tiny_model("trocr", decoder_layerdrop=0.1, layerdrop=0.1).save_pretrained(folder / "base")
    with pytest.raises(ConfigError, match="expects shifted labels"):
        prepare(folder, "")
