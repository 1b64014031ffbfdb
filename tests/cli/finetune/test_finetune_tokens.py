"""Which tokens `stagewise finetune` learns. The tokenizer has one for each byte, so token boundaries are exact."""

import itertools
import json
from datetime import datetime

import numpy as np
import pytest
import tokenizers
import transformers

from stagewise.cli.finetune import tokens
from stagewise.cli.finetune.rows import ID, LEARNED, describe
from stagewise.cli.finetune.templates import Template

MARKS = ["<end>", "<s>", "<user>", "<assistant>", "<system>", "<tool>", "<close>"]
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
LAST_QUESTION = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% if ns.last < 0 %}{{ raise_exception('no question') }}{% endif %}"
)
THOUGHTFUL = "{{ m.content.split('</think>')[-1] if loop.index0 < ns.last else m.content }}"


def template(body="{{ m.content }}" + CALLS, closing="<end>", first="", header="<{{ m.role }}>", prompt="<assistant>"):
    turns = "{% for m in messages %}" + header + body + closing + "{% endfor %}"
    return first + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def byte_tokenizer(source=None, adds=None):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(MARKS)
    if adds:
        special = [(mark, core.token_to_id(mark)) for mark in MARKS[:2]]
        core.post_processor = tokenizers.processors.TemplateProcessing(single=adds, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=source)


def user(content):
    return {"role": "user", "content": content}


def reply(content, *calls, **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"n": 1}}} for name in calls]
    return {"role": "assistant", "content": content, **more} | ({"tool_calls": calls} if calls else {})


SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "7"}
CHAT = [user("Q1"), reply("A1"), user("Q2"), reply("A2")]


@pytest.fixture
def read(tmp_path):
    def shown(records, source=None, stops=("<end>",), adds=None, date=datetime(2024, 3, 9)):
        """Each record's text, with what is learned between « and »."""
        tokenizer = byte_tokenizer(source, adds)
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        chosen = Template(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)), date)
        return [
            "".join(
                ("«{}»" if is_learned else "{}").format(tokenizer.decode([int(each & ID) for each in part]))
                for is_learned, part in itertools.groupby(record.tokens, lambda token: bool(token & LEARNED))
            )
            for record in tokens.tokenized(tmp_path / "data.jsonl", chosen, 10**6)
        ]

    return shown


CASES = {
    "weight 0": (
        template("{{ m.content }}{{ m.weight }}"),
        [user("Q1"), reply("A1", weight=0), user("Q2"), reply("A2", weight=1)],
        "<user>Q1<end><assistant>A1<end><user>Q2<end><assistant>«A2<end>»",
    ),
    "weight 0 on a call that is dropped, and on the last reply": (
        template("{{ m.content }}"),
        [user("Q"), reply("", "f", weight=0), RESULT, reply("A1"), reply("A2", weight=0)],
        "<user>Q<end><assistant><end><tool>7<end><assistant>«A1<end>»<assistant>A2<end>",
    ),
    "replies in a row, an empty one, and a question that quotes a reply": (
        template(),
        [user("<assistant>A<end>"), reply("A"), reply("", "f", "g"), reply("")],
        '<user><assistant>A<end><end><assistant>«A<end>»<assistant>«[f {"n": 1}][g {"n": 1}]<end>»<assistant>«<end>»',
    ),
    "thoughts and a greeting": (
        template(THOUGHTFUL, first=LAST_QUESTION),
        [SYSTEM, reply("Hi"), user("Q1"), reply("<think>a</think>A1"), user("Q2"), reply("<think>b</think>A2")],
        "<system>Be brief.<end><assistant>«Hi<end>»<user>Q1<end><assistant>«A1<end>»<user>Q2<end>"
        "<assistant>«<think>b</think>A2<end>»",
    ),
    "thoughts and a call": (
        template(THOUGHTFUL + CALLS, first=LAST_QUESTION),
        [user("Q1"), reply("<think>a</think>", "f"), RESULT, reply("<think>b</think>A1"), user("Q2"), reply("A2")],
        '<user>Q1<end><assistant>«[f {"n": 1}]<end>»<tool>7<end><assistant>«A1<end>»<user>Q2<end><assistant>«A2<end>»',
    ),
    "a generation prompt that opens the thought": (
        template(THOUGHTFUL + CALLS, first=LAST_QUESTION, prompt="<assistant><think>"),
        [user("Q1"), reply("", "f"), RESULT, reply("<b>A1"), user("Q2"), reply("<think>b</think>A2")],
        '<user>Q1<end><assistant>«[f {"n": 1}]<end>»<tool>7<end><assistant>«<b>A1<end>»<user>Q2<end>'
        "<assistant><think>«b</think>A2<end>»",
    ),
    "thoughts in a field of their own": (
        template("{% if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"),
        [user("Q1"), reply("A1", reasoning_content="a"), user("Q2"), reply("A2", reasoning_content="b")],
        "<user>Q1<end><assistant>«A1<end>»<user>Q2<end><assistant>«(b)A2<end>»",
    ),
    "numbered turns, trimmed and in capitals": (
        template("{{ m.content | trim | upper }}", header="{{ loop.index }}:", prompt="{{ messages | length + 1 }}:"),
        [user(" q1 "), reply(" a1\n"), user("q2"), reply("a2")],
        "1:Q1<end>2:«A1<end>»3:Q2<end>4:«A2<end>»",
    ),
    "a template that reads the questions": (
        template("{{ 'again' if m.content == 'Q2' else m.content }}"),
        CHAT,
        "<user>Q1<end><assistant>«A1<end>»<user>again<end><assistant>«A2<end>»",
    ),
    "arguments that must be a string": (
        template("{{ m.content }}" + CALLS.replace("| tojson", "+ '!'")),
        [user("Q"), reply("", "f")],
        '<user>Q<end><assistant>«[f {"n": 1}!]<end>»',
    ),
    "no stop token in a template of plain text": (
        template(closing="{{ '\\n' }}", header="{{ m.role }}: ", prompt="assistant:"),
        CHAT,
        "user: Q1\nassistant:« A1<end>»\nuser: Q2\nassistant:« A2<end>»\n",
    ),
    "no stop token after a call": (
        template(closing=""),
        [user("Q"), reply("A", "f"), RESULT, reply("B")],
        '<user>Q<assistant>«A[f {"n": 1}]<end>»<tool>7<assistant>«B<end>»',
    ),
    "turns closed by a token that does not stop": (
        template(closing="<close>"),
        CHAT[:2],
        "<user>Q1<close><assistant>«A1<close><end>»",
    ),
    "only the last reply stops": (
        template(closing="{{ '<end>' if loop.last and m.role == 'assistant' else '<close>' }}"),
        CHAT,
        "<user>Q1<close><assistant>«A1<close>»<user>Q2<close><assistant>«A2<end>»",
    ),
    "the date": (
        template(
            first="{% if date_string is undefined %}{% set date_string = strftime_now('%-d %b %Y') %}{% endif %}"
            "{{ date_string }}"
        ),
        CHAT[:2],
        "9 Mar 2024<user>Q1<end><assistant>«A1<end>»",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_chats(read, case):
    source, chat, expected = CASES[case]
    assert read([chat], source) == [expected]


def test_the_generation_config_says_what_stops(read):
    assert read([CHAT, {"prompt": "Q", "completion": "A"}], template(closing=""), stops=["<user>"]) == [
        "<user>Q1<assistant>«A1<user>»Q2<assistant>«A2<user>»",
        "Q«A<user>»",
    ]


@pytest.mark.parametrize("calls", ["", CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")], ids=["all", "one"])
def test_a_chat_whose_calls_are_dropped_is_left_out_and_named(read, capsys, calls):
    chats = [CHAT[:2], [user("Q"), reply("A", "f", "f"), RESULT, reply("B")]]
    assert read(chats, template("{{ m.content }}" + calls)) == ["<user>Q1<end><assistant>«A1<end>»"]
    assert "drops tool calls. Left out for that: 1 chat, the first on line 2" in capsys.readouterr().out


def test_a_role_that_is_dropped_is_named(read, capsys):
    read([[user("Q"), RESULT, reply("A")]], template("{{ m.content if m.role != 'tool' }}"))
    assert "drops messages with the role 'tool'" in capsys.readouterr().out


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A <end>"])
def test_start_and_stop_tokens_come_once(read, adds):
    records = [{"text": "a"}, {"text": "<s>a<end>"}, {"text": "a<end>\n"}, {"prompt": "<s>Q", "completion": "A<end>"}]
    expected = ["<s>«a<end>»", "«<s>a<end>»", "<s>«a<end>»", "<s>Q«A<end>»"]
    assert read(records, adds=adds) == expected


def test_plain_text_starts_with_one_start_token(tmp_path):
    (tmp_path / "data.txt").write_text("<s>a b")
    tokenizer = byte_tokenizer(adds="<s> $A")
    (record,) = tokens.tokenized(tmp_path / "data.txt", Template(tokenizer, None, datetime.now()), 8)
    assert tokenizer.decode((record.tokens & ID).tolist()) == "<s>a b"


@pytest.mark.parametrize("turn", [CHAT[:2], [reply("", "f"), RESULT]], ids=["questions", "calls"])
def test_the_rendered_text_grows_with_a_chats_length(read, monkeypatch, turn):
    sizes, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a, **k: sizes.append(len(text := render(*a, **k))) or text)
    totals = []
    for count in (20, 200):
        (text,) = read([[user("Q"), *turn * count]], template(THOUGHTFUL + CALLS, first=LAST_QUESTION))
        assert text.count("«") == count
        totals.append(sum(sizes) - sum(totals))
    assert totals[1] < 12 * totals[0]


def test_a_long_text_is_tokenized_in_windows_as_it_would_be_whole(tmp_path, monkeypatch):
    words = np.random.default_rng(0).choice(["the ", "cat", "  ", "café\n", "a" * 90, "<end>"], 400)
    text = "".join(words) + "."
    tokenizer = byte_tokenizer(adds="<s> $A").train_new_from_iterator([text], 280)
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": text}))
    expected, sizes, call = tokenizer.encode(text + "<end>"), [], type(tokenizer).__call__
    monkeypatch.setattr(tokens, "_WINDOW", 500)
    monkeypatch.setattr(tokens, "_OVERLAP", 200)
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: sizes.append(len(a[1])) or call(*a, **k))
    (record,) = tokens.tokenized(tmp_path / "data.jsonl", Template(tokenizer, None, datetime.now()), 8)
    assert (record.tokens & ID).tolist() == expected
    assert max(sizes) <= 900 < len(text)


def test_the_example_is_short_and_has_no_control_characters():
    tokenizer = byte_tokenizer()
    question, answer = (np.array(tokenizer.encode(text), np.uint32) for text in ("\x1b[2J\r\u202e", "ab" * 999))
    lines = describe(np.concatenate([question, answer | LEARNED] * 50), tokenizer).splitlines()
    assert lines[:2] == [r"  context  '\x1b[2J\r\u202e'", f"  learned  '{'ab' * 60}' ... '{'ab' * 60}'"]
    assert len(lines) == 9
