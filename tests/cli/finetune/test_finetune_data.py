"""The data that `stagewise finetune` reads: kinds of file, formats of record, folders and hub names."""

import csv
import gzip
import hashlib
import http.server
import io
import json
import random
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from huggingface_hub import constants

from stagewise import ConfigError
from stagewise.cli import main
from stagewise.cli.finetune import json_files, sources
from stagewise.cli.finetune.formats import Record
from stagewise.cli.finetune.records import has_records, read_records

PAIRS = [('Say "café";\nthen stop, please. ', "Café"), ("Two, and two?\t", " 004"), ("Nothing ", "NA")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]


def as_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read(path, data):
    return list(read_records(write(path, data)))


def texts(source):
    return [record.text for record in read_records(source)]


TABLE = as_table(ROWS)
FILES = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.txt": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode("utf-16")),
    "packed-with-no-suffix": gzip.compress(as_lines(ROWS).encode()),
    "plain.csv": TABLE,
    "table.txt": TABLE,
    "table.CSV.GZ": gzip.compress(TABLE.encode()),
    "tabs.tsv": as_table(ROWS, delimiter="\t"),
    "unicode-text.txt": as_table(ROWS, delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": as_table(ROWS, delimiter=";").encode("utf-8-sig"),
    "declared.csv": "sep=^\n" + as_table(ROWS, delimiter="^"),
    "titles.csv": "Text\nExported,today\n,\n" + TABLE.replace("prompt,completion", "Prompt,COMPLETION ") + ",\n\n",
    "index.csv": as_table([{"": number, **row} for number, row in enumerate(ROWS)]),
    "trailing-commas.csv": as_table([row | {"": ""} for row in ROWS]),
    "joined.csv": as_table(ROWS[:1]) + as_table(ROWS[1:]),
    "table.parquet": as_parquet([row | {"photo": b"\xff"} for row in ROWS]),
    "table.parquet.gz": gzip.compress(as_parquet(ROWS)),
    "parquet-with-no-suffix": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_examples(tmp_path, name):
    records = read(tmp_path / name, FILES[name])
    assert [(record.prompt, record.text, record.is_example) for record in records] == [(*pair, True) for pair in PAIRS]
    assert has_records(tmp_path / name)


@pytest.mark.parametrize("part", [1, 2, 7, 64])
def test_json_is_read_alike_wherever_its_parts_end(tmp_path, monkeypatch, part):
    monkeypatch.setattr(json_files, "_PART", part)
    row = json.dumps({"text": "a😀]", "n": [True, None, -1.5e10, float("-inf")]})
    records = read(tmp_path / "a.json", f"// a comment\n[\n{row},{row}, # [\n\n{row}]\n# the end")
    assert records == [Record(line, "a😀]") for line in (3, 3, 5)]


BAD_FILES = [
    ("a.json", '[\n{"text": "a"},\n{"text": "b",\n}]', "line 3: .*trailing comma.*line 4"),
    ("a.json", '\n[{"text": "a"},\n', "line 2: .*never closed"),
    ("a.json", '{"data": [{"text": "a"}]}', "line 1: .*array under 'data'"),
    ("a.jsonl", '{"text": "a"}\n' * 9000 + '{"text": "a"\n{"text": "a"}', "line 9001: this is not JSON"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: .*twice"),
    ("a.csv", TABLE + "one,two,three\n", "line 6: .*3 cells, but the header has 2"),
    ("a.csv", TABLE + "Total\n", "line 6: .*1 cell,"),
    ("a.csv", TABLE + '"open,two\nthree,four\n', "line 6: .*not valid CSV"),
    ("a.csv", TABLE.encode("cp1252"), "line 2: .*UTF-8"),
    ("a.csv", "text\nDear all,\n", "line 2: .*2 cells"),
    ("a.csv", "question,answer\nWhat is this?,text\nAnd this?,more\n", "line 1: a CSV .*'answer', 'question'"),
    ("a.txt", "question;answer\nWho, me?;Yes\nWhy?;So\n", "line 1: a CSV .*'answer', 'question'"),
    ("a.txt", "My examples\n" + as_lines(ROWS), "line 1: this is not JSON"),
    ("a.txt", "Row id,text\n1,a\n2,b,c\n", "line 3: .*3 cells"),
    ("a.txt", 'messages\n"[{""role"": ""user""}]"\n', "line 2: a message needs"),
    ("a.json", "```json\n[]\n```", "line 1: .*code fence"),
    ("a.csv", "```csv\ntext\na\n```", "line 4: .*code fence"),
    ("a.csv", "text\na\0", "line 2: .*NUL"),
    ("a.json", '[{"instruction": "a", "output": null}]', "null for 'output'"),
    ("a.csv", "text,Text\na,b\n", "'text' is given twice"),
    ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2: 'messages' is not JSON .*double quotes"),
    ("a.parquet", as_parquet([{"text": "a"}] * 40 + [{"text": None}]), "row 41: it needs"),
    ("a.parquet", as_parquet([{"body": "a"}]), "but has 'body'"),
    ("a.parquet", as_parquet(ROWS)[:-9], "cannot be read as Parquet"),
    ("a.jsonl.gz", gzip.compress(as_lines(ROWS).encode())[:-9], "damaged gzip"),
    ("a.xlsx", b"PK\3\4", "Save it as CSV"),
]


@pytest.mark.parametrize(("name", "data", "problem"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, name, data, problem):
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path / name, data)


def test_rows_with_nothing_to_learn_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="2 rows with an empty 'completion', the first on line 6"):
        assert len(read(tmp_path / "a.csv", TABLE + "Unanswered,\nTotal: 4,\n")) == 3


@pytest.mark.parametrize(
    "text",
    [
        "Text, images and sound\nare media, they say.\nYes, indeed.\n",
        "Well, then\nwe go, now\nor not, ever\n",
        "Text\nis what this is.\n",
        "# Data\n| prompt | completion |\n| --- | --- |\n",
        "[1] A footnote.\n",
        "PAR1 is a gene.\n",
    ],
)
def test_prose_is_not_taken_for_a_table(tmp_path, text):
    assert read(tmp_path / "a.txt", text) == [Record(1, text)]
    assert not has_records(tmp_path / "a.txt")


def call(arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def reply(**fields):
    return {"messages": [CHAT[0], {"role": "assistant", **fields}]}


SYSTEM = {"role": "system", "content": "Be brief"}
CALLING = [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call({"a": "[1]"})]}]
SHAREGPT = [{"from": "Human:", "value": "Hi there"}, {"from": "gpt", "value": "Hello"}]
SHAREGPT_CALL = {"from": "function_call", "value": json.dumps(call({"a": "[1]"})["function"])}


@pytest.mark.parametrize(
    ("value", "messages"),
    [
        ({"conversations": SHAREGPT}, CHAT),
        ({"Conversations": CHAT, "system": "Be brief"}, [SYSTEM, *CHAT]),
        ({"messages": [SYSTEM | {"role": "developer"}, *SHAREGPT]}, [SYSTEM, *CHAT]),
        ({"messages": json.dumps(CHAT)}, CHAT),
        (reply(content=[{"type": "text", "text": "He"}, "l", {"type": "output_text", "text": "lo"}]), CHAT),
        (reply(content="Hello", weight=1.0, tool_calls=[]), CHAT),
        (reply(content="Hello", weight=0), [CHAT[0], CHAT[1] | {"weight": 0}]),
        ({"conversations": [SHAREGPT[0], SHAREGPT[1] | {"loss": False}]}, [CHAT[0], CHAT[1] | {"weight": 0}]),
        (reply(content=None, tool_calls=[call('{"a": "[1]"}')]), CALLING),
        (reply(function_call=call('{"a": "[1]"}')["function"]), CALLING),
        (
            {"conversations": [SHAREGPT[0], SHAREGPT_CALL, {"from": "observation", "value": "7"}]},
            [*CALLING, {"role": "tool", "content": "7"}],
        ),
    ],
)
def test_chats_take_one_form(tmp_path, value, messages):
    assert read(tmp_path / "a.jsonl", as_lines([value])) == [Record(1, messages=messages, is_example=True)]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (reply(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]), "'image_url', but only text"),
        ({"image": "a.png", "conversations": [{"from": "gpt", "value": "<image>"}]}, "its image, but only text"),
        (reply(content="a", weight=0.5), "'weight' is 0.5"),
        (reply(content="a", train="no"), "'train' is 'no'"),
        (reply(tool_calls=[call("{a")]), "'arguments' is not JSON"),
        ({"conversations": [{"from": "Ann", "value": "a"}]}, "from 'ann'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "list of pairs"),
    ],
)
def test_what_cannot_be_learned_is_named(tmp_path, value, problem):
    with pytest.raises(ConfigError, match=f"line 2: .*{problem}"):
        read(tmp_path / "a.jsonl", "\n" + as_lines([value]))


def test_a_templates_own_role_is_passed_on_with_a_warning(tmp_path):
    messages = [{"role": "document", "content": "a"}, *CHAT]
    with pytest.warns(UserWarning, match="'document' are not learned"):
        assert read(tmp_path / "a.jsonl", as_lines([{"messages": messages}]))[0].messages == messages


def test_alpaca(tmp_path):
    plain = {"instruction": "Add.", "input": "", "output": "3", "system": "", "history": []}
    rows = [plain, plain | {"input": "1, 2", "system": "Be brief.", "history": [["Hi.", "Yes?"]]}]
    cells = [row | {"history": json.dumps(row["history"])} for row in rows]
    for name, data in {"a.json": json.dumps(rows), "a.csv": as_table(cells), "a.parquet": as_parquet(rows)}.items():
        assert [(record.prompt, record.text) for record in read(tmp_path / name, data)] == [
            ("### Instruction:\nAdd.\n\n### Response:\n", "3"),
            (
                "Be brief.\n\n### Instruction:\nHi.\n\n### Response:\nYes?\n\n"
                "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n",
                "3",
            ),
        ]


def test_other_fields_beside_a_text_are_ignored(tmp_path):
    rows = [{"text": "a", "tools": "brush, rag"}, {"text": "b", "instruction": "c", "output": "d"}]
    assert read(tmp_path / "a.jsonl", as_lines(rows)) == [Record(1, "a"), Record(2, "b")]


def test_chats_in_cells(tmp_path):
    row = {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:]), "tools": '[{"name": "f"}]'}
    assert read(tmp_path / "a.csv", as_table([row])) == [
        Record(2, messages=CHAT, tools=[{"name": "f"}], first_learned=1, is_example=True)
    ]


def test_columns_do_not_give_one_call_the_arguments_of_another(tmp_path):
    rows = [reply(content="", tool_calls=[call(arguments)]) for arguments in ({"a": 1}, {"b": "x"})]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "json.parquet")
    for path in (write(tmp_path / "a.parquet", as_parquet(rows)), tmp_path / "json.parquet"):
        assert [record.messages for record in read_records(path)] == [row["messages"] for row in rows]


def card(*configs):
    return f"---\n{json.dumps({'configs': configs})}\n---\nAbout.\n"


def fill(folder, names, readme=None):
    """Each file holds its own name."""
    for name in names:
        write(folder / name, as_parquet([{"text": name}]) if "parquet" in name else as_lines([{"text": name}]))
    if readme:
        write(folder / "README.md", readme)
    return folder


SPLITS = [{"split": "train", "path": "x/*"}, {"split": "test", "path": "y/*"}]
FOLDERS = [
    (["data/train-0.parquet", "data/train-1.parquet"], ["data/test-0.parquet", "extra.jsonl"], None),
    (["train/a.jsonl"], ["test/a.jsonl", "train/val.jsonl"], "No header."),
    (["a.jsonl", "constraints.jsonl"], ["valid.jsonl", "dataset_info.json", "notes.txt", ".cache/b.json"], None),
    (["x/a.jsonl"], ["y/a.jsonl", "train.jsonl"], card({"config_name": "default", "data_files": SPLITS})),
    (
        ["b/train.jsonl"],
        ["a/train.jsonl", "b/test.jsonl"],
        card({"config_name": "a", "data_dir": "a"}, {"config_name": "b", "data_dir": "b", "default": True}),
    ),
]


@pytest.mark.parametrize(("train", "others", "readme"), FOLDERS)
def test_a_folder_gives_its_train_split(tmp_path, train, others, readme):
    records = read_records(fill(tmp_path, train + others, readme))
    assert [(record.text, record.file) for record in records] == [(name, tmp_path / name) for name in train]


@pytest.mark.parametrize(
    ("readme", "problem"),
    [
        (None, "no train split. It holds 'test.jsonl'"),
        (card({"config_name": "a"}, {"config_name": "b"}), "subsets 'a', 'b'"),
        (card({"data_files": SPLITS[1:]}), "no train split, only 'test'"),
    ],
)
def test_a_folder_with_no_clear_train_split_is_refused(tmp_path, readme, problem):
    with pytest.raises(ConfigError, match=problem):
        texts(fill(tmp_path, ["test.jsonl"], readme))


def test_folders_from_save_to_disk(tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": list(letters)}) for letters in ("abc", "z"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "cached"})
    assert list((tmp_path / "train").glob("cache-*"))
    assert texts(tmp_path) == texts(tmp_path / "train") == ["a", "b", "c"]
    next((tmp_path / "train").glob("data-*")).unlink()
    with pytest.raises(ConfigError, match="lacks 'data-"):
        texts(tmp_path)


def test_a_folder_of_texts_is_one_document_without_a_runs_output(tmp_path):
    for name, text in {"a.txt": "one", "b.txt": "two\n", "out/finetune.json": "{}", "out/tokenizer.json": "{}"}.items():
        write(tmp_path / name, text)
    assert texts(tmp_path) == ["one\ntwo\n"]
    assert not has_records(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path / "hub"` as every data set but "me/missing", and notes the files that are downloaded."""
    root, commit, downloads = tmp_path / "hub", "c" * 40, set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if name := self.path.partition(f"/resolve/{commit}/")[2]:
                data = (root / name).read_bytes()
                downloads.add(name)
            elif "/tree/" in self.path:
                files = [path for path in root.rglob("*") if path.is_file()]
                tree = [{"type": "file", "path": str(p.relative_to(root)), "size": p.stat().st_size} for p in files]
                data = json.dumps([entry | {"oid": "0"} for entry in tree]).encode()
            else:
                data = json.dumps({"id": "me/data", "sha": commit}).encode()
            self.send_response(404 if "me/missing" in self.path else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    monkeypatch.chdir(tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with mock.patch.multiple(
            constants,
            ENDPOINT=url,
            HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_TELEMETRY=True,
            HF_HUB_CACHE=str(tmp_path / "cache"),
        ):
            yield downloads
        server.shutdown()


@pytest.mark.parametrize("number", range(len(FOLDERS)))
def test_a_hub_name_gives_its_train_split(tmp_path, hub, number):
    train, others, readme = FOLDERS[number]
    fill(tmp_path / "hub", train + others, readme)
    assert texts(Path(f"me/data{number}")) == train
    assert hub >= set(train) and not any("test" in name for name in hub)
    sources._download.cache_clear()
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
        assert texts(Path(f"me/data{number}")) == train


@pytest.mark.parametrize(
    ("name", "problem"),
    [("me/missing", "no file or folder, and cannot be fetched"), ("me/a.jsonl", "No such"), ("hub/a", "No such")],
)
def test_a_mistyped_name_or_path(tmp_path, hub, capsys, name, problem):
    fill(tmp_path / "hub", ["train.jsonl"])
    assert main(["finetune", "hub", name, "--stages=1", "--out=out"]) == 2
    assert problem in capsys.readouterr().err


def prose(count, separators):
    choose = random.Random(0).choice
    return "".join(choose(["the", "cat's", "dog.", "1234", "猫が"]) + choose(separators) for _ in range(count))


def test_cuts_at_line_starts_stay_where_saved_runs_have_them(tmp_path):
    text = prose(30_000, " \n") + prose(40_000, [" ", "\n "]) + prose(40_000, [" ", "\n", "\n\n", "\n "])
    wanted, at = [0], 0
    for line in text.splitlines(keepends=True):
        wanted += [at] * (at - wanted[-1] >= 2**16 and not line[0].isspace())
        at += len(line)
    parts = [record.text for record in read(tmp_path / "a.txt", text)]
    cuts = [len("".join(parts[:number])) for number in range(len(parts))]
    assert [cut for cut in cuts if text[cut] != " "] == wanted != cuts


@pytest.mark.parametrize("separators", [[" ", "  ", ", "], [" ", "\n ", "\n\n\t"], ["\u3002", "\n\u3000"]], ids=ascii)
def test_text_without_line_starts_is_cut_between_tokens(tmp_path, separators):
    records = read(tmp_path / "a.txt", text := prose(40_000, separators))
    assert max(len(record.text) for record in records) <= 2**17 < len(text)
    assert [record.line for record in records].count(1) == 1
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    assert [word for record in records for word, _ in split(record.text)] == [word for word, _ in split(text)]


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.txt", "a.txt.gz"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"text": "x" * 10_000}] * 1000
    data = {"a.json": json.dumps(rows), "a.csv": as_table(rows)}.get(name, "word " * 2_000_000).encode()
    write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    tracemalloc.start()
    try:
        assert sum(len(record.text) for record in read_records(tmp_path / name)) == 10**7
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()
