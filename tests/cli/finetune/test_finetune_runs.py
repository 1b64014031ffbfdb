"""How a run of `stagewise finetune` starts, resumes and fails. The ranks are real, but no launcher starts them."""

import argparse
import contextlib
import csv
import io
import json
import re
import shutil
import signal
import time
import warnings
from datetime import datetime
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support.commands import started
from support.families import TEMPLATE, make_tokenizer, tiny_model
from support.ranks import on_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stagewise import ConfigError
from stagewise.cli.arguments import UsageError
from stagewise.cli.finetune import add_arguments
from stagewise.cli.finetune import job as jobs
from stagewise.cli.finetune.files import HELD_BACK
from stagewise.cli.finetune.merging import merge
from stagewise.cli.finetune.options import resolve
from stagewise.cli.finetune.training import Training

OLD = Path(__file__).parents[2] / "fixtures" / "finetune-format-1"
OLD_OPTIONS = "--steps=4 --save-every=2 --batch=2 --validation=3 --lr=0.01"
IDS = torch.tensor([[4, 5, 7, 8, 6]])


def prepare(folder, options, model="base", data="data.jsonl"):
    add_arguments(parser := argparse.ArgumentParser())
    words = [folder / model, folder / data, "--stages=2", f"--out={folder / 'out'}", "--samples=0", *options.split()]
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


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantized_run_learns_and_must_be_resumed_as_one(folder, bits):
    said = finetune(folder, f"--steps=2 --batch=2 --lr=1e-2 --lora=2 --quantize={bits}")
    assert losses(said)[-1] < losses(said)[0], said
    assert not torch.equal(logits(folder / "out"), logits(folder / "base"))
    with pytest.raises(ConfigError, match="another --quantize"):
        prepare(folder, "--steps=4 --lora=2")


def test_validation_data_history_and_samples(folder):
    chat = [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "sees the café"}]
    (folder / "eval.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 3)
    options, out = f"--batch=2 --lr=1e-2 --save-every=2 --samples=1 --eval-data={folder / 'eval.jsonl'}", folder / "out"
    finetune(folder, f"--steps=2 {options}")
    with open(out / "history.csv", "a") as file:
        file.write("3,99.0,0.1,\n")  # as if a step had been lost in a crash
    said = finetune(folder, f"--steps=4 {options} --report-to=tensorboard")

    model, tokenizer = (
        kind.from_pretrained(out) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = tokenizer("dog user a dog <end> assistant sees the café <end>", return_tensors="pt").input_ids
    expected = model(ids, labels=ids.masked_fill(torch.arange(10) < 6, -100)).loss.item()
    rows = list(csv.DictReader((out / "history.csv").read_text().splitlines()))
    assert [(row["step"], bool(row["validation_loss"])) for row in rows] == [(str(n), n % 2 == 0) for n in range(5)]
    assert float(rows[3]["loss"]) < 99
    assert [losses(said)[-1], float(rows[4]["validation_loss"])] == pytest.approx([expected] * 2, abs=1e-4)
    assert json.loads((out / "finetune.json").read_text())["validation"] == 0
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert len(EventAccumulator(str(out / "tensorboard")).Reload().Scalars("Train/Samples/train_loss")) == 2
    *earlier, sample = map(json.loads, (out / "samples.jsonl").read_text().splitlines())
    assert [each["step"] for each in earlier] == [0, 2]
    greedy = model.generate(ids[:, :6], max_new_tokens=32, do_sample=False)[0, 6:]
    assert sample == {"step": 4, "prompt": tokenizer.decode(ids[0, :6]), "generated": tokenizer.decode(greedy)}
    assert repr(sample["generated"]) in said


def test_lora_options_and_merging(folder):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(folder / "base")
    options, out = (
        "--batch=2 --lr=1e-1 --lora=2 --lora-alpha=3 --lora-dropout=0.1 --lora-targets=q_proj,lm_head",
        folder / "out",
    )
    finetune(folder, f"--steps=1 {options}")
    for steps, more in ((2, "--merge"), (3, "")):  # a run that was merged once stays so
        on_ranks(2, train, job := prepare(folder, f"--steps={steps} {options} {more}"))
        merge(job)
    config = peft.PeftConfig.from_pretrained(out / "adapter")
    assert (config.lora_alpha, config.lora_dropout, config.target_modules) == (3, 0.1, {"q_proj", "lm_head"})
    assert not (out / "adapter_config.json").exists()
    torch.testing.assert_close(logits(out), logits(out / "adapter"))
    assert not torch.allclose(logits(out), logits(folder / "base"), atol=1e-3)
    with pytest.raises(ConfigError, match="another --lora-alpha"):
        prepare(folder, f"--steps=4 {options} --lora-alpha=4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lora-alpha=3", "Add --lora"),
        ("--merge", "--merge needs"),
        ("--lora=2 --lora-targets=q_proj,v_prj", "'v_prj', which is no module .* 'v_proj'"),
    ],
)
def test_lora_options_that_would_do_nothing(folder, options, message):
    with pytest.raises(ConfigError, match=message):
        prepare(folder, options)


def resolved(*words):
    add_arguments(parser := argparse.ArgumentParser())
    resolve(options := parser.parse_args(map(str, words)))
    return options


def test_a_config_file_yields_to_the_command_line_and_is_saved_with_the_result(folder):
    lines = f"model: {folder / 'base'}", f"data: {folder / 'data.jsonl'}", "stages: 2", "learning-rate: 1e-3  # peak"
    lines += "lora: 2", "lora_targets: [v_proj, q_proj]", "seed: 5", "steps: 9", "pack: no", "memory: 1GiB", "warmup:"
    (folder / "run.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    job = jobs.prepare(
        resolved("--config", folder / "run.yaml", "--out", folder / "out", "--seed=0", "--epochs=8", "--pack")
    )
    assert (job.lr, job.lora_targets, job.seed, job.pack, job.memory) == (1e-3, ["q_proj", "v_proj"], 0, True, 2**30)
    assert job.steps != 9
    again = jobs.prepare(resolved("--config", folder / "out" / "settings.yaml"))
    assert vars(again) | {"date": job.date, "lora_alpha": None} == vars(job)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: 2\nlora_rnak: 2", "line 2: 'lora_rnak' is not an option"),
        ("lr: 1\nlearning_rate: 2", "line 2: 'lr' is given twice"),
        ("stages: two", "line 1: .*whole number"),
        ("lora:\n  r: 8", "'lora' takes one value"),
        ("pack: 1", "true or false"),
        ("steps: 1\nepochs: 1", "both 'steps' and 'epochs'"),
        ("a: [", "not valid YAML"),
        ("", "one option on each line"),
        ("stages: 2", "required: MODEL, DATA, --out"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolved("--config", tmp_path / "run.yaml")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_is_running(folder, number):
    words = "finetune base --stages 2 data.jsonl --out out --steps 100000 --save-every 100000 --batch 2 --samples 0"
    history = folder / "out" / "history.csv"
    with started(folder, *words.split()) as job:
        while job.poll() is None and not (history.exists() and len(history.read_text().splitlines()) > 4):
            time.sleep(0.1)
        job.send_signal(number)
        said, errors = job.communicate(timeout=60)
    step = history.read_text().splitlines()[-1].partition(",")[0]
    assert (job.returncode, f"Saved step {step}." in said) == (128 + number, True), errors
    assert f"Resuming from step {step}." in finetune(folder, f"--steps={int(step) + 1}")
