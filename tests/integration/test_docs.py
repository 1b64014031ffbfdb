"""The manual's code runs, its links lead somewhere, and it names every setting."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.families import make_tokenizer, tiny_model

from stagewise.config import Pipeline, load_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def test_python_blocks_run_on_two_ranks(tmp_path):
    scripts = {f"{page.stem}_{n}.py": code for page in PAGES for n, code in enumerate(blocks(page, "python"))}
    for name, code in scripts.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    for part in (tiny_model("llama"), make_tokenizer()):  # a folder of that name comes before the hub
        part.save_pretrained(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    # One job for them all, since starting ranks takes longer than any block.
    (tmp_path / "each.py").write_text(
        "import runpy, sys\nkept = [runpy.run_path(name, run_name='__main__') for name in sys.argv[1:]]"
    )

    command = [sys.executable, "-m", "stagewise", "run", "--ranks", "2", "each.py", *scripts]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert job.returncode == 0, job.stderr
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", job.stdout, re.MULTILINE)]
    assert losses[2] < losses[0]  # the README's
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.filterwarnings("error")
def test_json_blocks_are_valid_configs():
    configs = [json.loads(text) for page in PAGES for text in blocks(page, "json")]
    assert configs
    for config in configs:
        load_settings({"train_batch_size": 64} | config, replicas=1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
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
