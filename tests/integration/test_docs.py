"""The code in the manual and in the released manual runs, links resolve, and every setting is documented."""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.families import make_tokenizer, tiny_model

from stagewise.cli.finetune.options import add_arguments, resolve
from stagewise.config import Pipeline, load_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_BLOCKS = sorted((ROOT / "tests" / "fixtures" / "release" / "manual").glob("*.txt"))

# One job runs all blocks, since starting ranks takes longer than any block.
RUN_EACH = """
import contextlib, os, runpy, sys
kept = []
for folder, name in map(os.path.split, sys.argv[1:]):
    with contextlib.chdir(folder):
        kept.append(runpy.run_path(name, run_name="__main__"))
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def test_python_blocks_run_on_two_ranks(tmp_path):
    scripts = {f"{page.stem}_{n}.py": code for page in PAGES for n, code in enumerate(blocks(page, "python"))}
    scripts = {f"current/{name}": code for name, code in scripts.items() if "stagewise.launch(" not in code}
    released = {f"released/{path.stem}.py": path.read_text(encoding="utf-8") for path in RELEASED_BLOCKS}
    assert len(released) == 10
    scripts |= {name: code for name, code in released.items() if code not in scripts.values()}
    # Each manual has its own working directory, so that neither resumes from the other's checkpoints.
    for folder in ("current", "released"):
        for part in (tiny_model("llama"), make_tokenizer()):  # a local folder takes precedence over the Hub
            part.save_pretrained(tmp_path / folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    for name, code in scripts.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    (tmp_path / "each.py").write_text(RUN_EACH)

    command = [sys.executable, "-m", "stagewise", "run", "--ranks", "2", "each.py", *scripts]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert job.returncode == 0, job.stderr
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", job.stdout, re.MULTILINE)]
    assert losses[2] < losses[0]  # the README's
    assert (tmp_path / "current" / "adapter" / "adapter_model.safetensors").exists()


def test_python_blocks_that_start_their_own_ranks(capsys):
    (code,) = (code for page in PAGES for code in blocks(page, "python") if "stagewise.launch(" in code)
    exec(code, {})
    assert capsys.readouterr().out.splitlines()[-1] == code.rpartition("# ")[2].strip()


def test_yaml_blocks_are_valid_options(tmp_path):
    (text,) = (text for page in PAGES for text in blocks(page, "yaml"))
    (tmp_path / "run.yaml").write_text(text)
    add_arguments(parser := argparse.ArgumentParser())
    resolve(options := parser.parse_args(["--config", str(tmp_path / "run.yaml")]))
    assert (options.lr, options.merge) == (2e-4, True)


@pytest.mark.filterwarnings("error")
def test_json_blocks_are_valid_configs():
    configs = [json.loads(text) for page in PAGES for text in blocks(page, "json")]
    assert configs
    for config in configs:
        load_settings({"train_batch_size": 64} | config, replicas=1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_config_page_names_every_setting():
    page = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    keys = {key.partition(".")[0] for key in load_settings({"train_batch_size": 1}, replicas=1).as_dict()}
    keys |= {field.name for field in dataclasses.fields(Pipeline)}
    assert [key for key in keys if f"`{key}`" not in page] == []
