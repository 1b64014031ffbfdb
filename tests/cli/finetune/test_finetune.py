"""`stagewise finetune`: its reading of files, its rows, and whole runs on a tiny model."""

import fcntl
import json
import os
import re
from datetime import datetime

import numpy as np
import peft
import pytest
import torch
import transformers
from support.commands import stagewise
from support.families import TEMPLATE, WORDS, make_tokenizer, tiny_model

from stagewise import ConfigError
from stagewise.cli import main
from stagewise.cli.finetune.records import has_records, read_records
from stagewise.cli.finetune.rows import Rows, collate, write_rows
from stagewise.cli.finetune.suitability import require_suitable
from stagewise.cli.finetune.templates import Template
from stagewise.cli.finetune.tokens import tokenized
from stagewise.huggingface.loading import default_lora

CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "the cat"), ("assistant", "a dog"), ("user", "a dog"), ("assistant", "sees")]
]
LINES = [{"text": "the café ."}, {"prompt": "the cat ", "completion": "sees a dog"}, {"messages": CHAT}]
FILES = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
}


def as_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("text", ["the café\n\nsees a dog\n", as_lines(LINES)], ids=["text", "JSON"])
def test_files_as_people_save_them(tmp_path, form, text):
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(FILES[form](text))
    assert list(read_records(tmp_path / "saved")) == list(read_records(tmp_path / "clean")) != []


@pytest.mark.parametrize("name", ["a.JSONL", "a.txt"])
def test_blank_lines_comments_and_capitals(tmp_path, name):
    (tmp_path / name).write_text('\n# mine\n{"Text": "a", "messages": null}\n  \n')
    assert [(record.line, record.text) for record in read_records(tmp_path / name)] == [(3, "a")]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'["a"]', "an object"),
        (b'{"txt": "a"}', "has 'txt'"),
        (b'{"text": 1}', "text in quotes"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"messages": [{"from": "human"}]}', "'role' and 'content'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
    ],
)
def test_a_bad_line_is_named_before_the_model_is_looked_for(tmp_path, capsys, line, problem):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line)
    assert main(["finetune", "no/model", str(tmp_path / "a.jsonl"), "--stages=2", f"--out={tmp_path / 'out'}"]) == 2
    assert re.search(f"line 3: .*{problem}", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def rows_of(tmp_path, text, length, pack=False, template=TEMPLATE):
    """Each row's words, with those that are learned in capitals; and the batch of all rows."""
    (tmp_path / "data").write_text(text, encoding="utf-8")
    data = tmp_path / "data"
    records = tokenized(data, Template(make_tokenizer(template), None, datetime.now()), length)
    rows = Rows(tmp_path, range(write_rows(data, records, not has_records(data), 11, length, pack, tmp_path).rows))
    batch, shown = collate(list(rows), pack), []
    for row, ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        assert (labels[len(row) :] == -100).all()
        shown.append(" ".join(WORDS[i].upper() if labels[n] == i else WORDS[i] for n, i in enumerate(ids[: len(row)])))
    return shown, batch


def test_only_completions_and_replies_are_learned(tmp_path):
    assert rows_of(tmp_path, as_lines(LINES), 20)[0] == [
        "the CAFÉ . <END>",
        "the cat SEES A DOG <END>",
        "user the cat <end> assistant A DOG <END> user a dog <end> assistant SEES <END>",
    ]


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    template = TEMPLATE.replace("{{ m.content }} ", "{{ '. ' if loop.last else '' }}{{ m.content }}")
    (row,) = rows_of(tmp_path, as_lines(LINES[2:]), 20, template=template)[0]
    assert row == "user the cat <end> assistant A DOG <END> user a dog <end> assistant . SEES <END>"
    with pytest.raises(ConfigError, match="line 1: the tokenizer has no chat template"):
        rows_of(tmp_path, as_lines(LINES[2:]), 20, template=None)


def test_tool_calls_and_short_replies_under_such_a_template(tmp_path):
    body = "{{ '. ' if loop.last else '' }}{{ m.content }}{{ m.tool_calls }}"
    template = "{{ tools[0].name }} " + TEMPLATE.replace("{{ m.content }} ", body)
    chat = [CHAT[0], {"role": "assistant", "tool_calls": "sees"}, CHAT[0], {"role": "assistant", "content": "a"}]
    (row,) = rows_of(
        tmp_path, as_lines([{"messages": chat + CHAT[2:], "tools": [{"name": "dog"}]}]), 40, template=template
    )[0]
    assert row.startswith("dog user the cat <end> assistant SEES <END> user the cat <end> assistant A <END> user a")


def test_packing_keeps_examples_whole_and_apart(tmp_path):
    shown, batch = rows_of(tmp_path, as_lines(LINES[:2] + LINES[1:2]), 11, pack=True)
    assert shown == ["the CAFÉ . <END> the cat SEES A DOG <END>", "the cat SEES A DOG <END>"]
    assert batch["position_ids"][0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]


def test_a_long_text_loses_no_token(tmp_path):
    words = np.random.default_rng(0).choice(WORDS[4:], 40_000)
    shown, _ = rows_of(tmp_path, "".join(word + " \n"[n % 9 == 0] for n, word in enumerate(words)), 100)
    assert " ".join(shown).lower().split() == list(words)


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "text.txt").write_text("the cat sees a dog .\n" * 200)
    (tmp_path / "lines.jsonl").write_text(as_lines(LINES * 20), encoding="utf-8")
    return tmp_path


def finetune(folder, *arguments):
    code, out, err = stagewise(folder, "finetune", "base", *arguments, "--out=out", "--lr=1e-2", "--samples=0")
    assert code == 0, err
    assert "tokens/s" in err
    return out, [float(loss) for loss in re.findall(r"validation loss (\S+)", out)]


def held_back_loss(model, folder):
    total = count = 0
    for line in (folder / "out" / "validation.jsonl").read_text().splitlines():
        batch = {name: torch.tensor([row]) for name, row in json.loads(line).items()}
        own = int((batch["labels"][:, 1:] != -100).sum())
        total, count = total + own * model(**batch, use_cache=False).loss.item(), count + own
    return total / count


def test_a_full_run_resumes_and_loads_in_transformers(folder, capsys):
    _, first = finetune(folder, "text.txt", "--stages=2", "--steps=4", "--length=16")
    out, second = finetune(folder, "text.txt", "--stages=1", "--steps=8", "--length=16")
    assert "Resuming from step 4" in out
    assert first[0] > first[-1] == second[0] > second[-1]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    assert held_back_loss(model, folder) == pytest.approx(second[-1], abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(folder / "out").chat_template == TEMPLATE

    for data, out, problem in [("lines.jsonl", "out", "a run with another"), ("text.txt", "base", "did not write")]:
        arguments = [folder / "base", folder / data, "--stages=1", "--length=16", f"--out={folder / out}"]
        assert main(["finetune", *map(str, arguments)]) == 2
        assert problem in capsys.readouterr().err


def test_a_lora_run_loads_in_peft(folder):
    _, losses = finetune(folder, "lines.jsonl", "--stages=2", "--lora=2", "--pack", "--length=32", "--epochs=2")
    assert losses[-1] < losses[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "out")
    assert held_back_loss(model, folder) == pytest.approx(losses[-1], abs=1e-4)


def test_nothing_in_the_output_folder_is_lost(folder, capsys):
    def refused(problem):
        before = {path: path.read_bytes() for path in out.iterdir()}
        assert main(["finetune", str(folder / "base"), str(folder / "text.txt"), "--stages=1", f"--out={out}"]) == 2
        assert problem in capsys.readouterr().err
        assert {path: path.read_bytes() for path in out.iterdir()} == before

    (out := folder / "out").mkdir()
    (out / "validation.jsonl").write_text("mine")
    refused("would overwrite 'validation.jsonl'")
    for name in ("finetune.json", "config.json"):
        (out / name).write_text("{}")
    refused("a finished model")
    descriptor = os.open(out, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    refused("Another stagewise finetune")
    os.close(descriptor)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt", "gptj", "falcon", "jamba", "qwen3_next"])
def test_packing_is_refused_where_examples_would_see_each_other(family):
    model, positions = tiny_model(family).eval(), torch.tensor([[0, 1, 2, 0, 1, 2]])
    rows = [torch.tensor([[first, 3, 4, 5, 6, 7]]) for first in (2, 9)]
    one, other = (model(ids, position_ids=positions, use_cache=False).logits[0, 3:] for ids in rows)
    if torch.allclose(one, other, rtol=0, atol=1e-6):
        require_suitable(model, 1, pack=True, lora=None)
    else:
        with pytest.raises(ConfigError, match="--pack"):
            require_suitable(model, 1, pack=True, lora=None)


def test_a_model_that_sees_later_tokens_is_refused():
    require_suitable(tiny_model("bert"), 1, pack=False, lora=default_lora(2))
    with pytest.raises(ConfigError, match="see later ones"):
        require_suitable(tiny_model("bert", is_decoder=False), 1, pack=False, lora=None)
