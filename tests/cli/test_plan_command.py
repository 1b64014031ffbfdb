"""`stagewise plan`, and its page in a real browser."""

import base64
import contextlib
import io
import json
import re
import shutil
import subprocess

import pytest
import transformers
from support.ranks import on_ranks

from stagewise.cli import main
from stagewise.cli.plan.profiler import ModelProfiler, PlanOptions
from stagewise.plan.actions import Method

NAME = "<img src=x onerror=alert(1)>"
MODEL = f"""
import torch
from torch import nn

def build():
    block = type({NAME!r}, (nn.Sequential,), {{}})
    layers = [block(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(40)]
    return layers, nn.MSELoss(), (torch.randn(256, 128), torch.randn(256, 128))
"""
# The page runs no script, so this one looks at it from a frame around it.
PROBE = """<iframe width=1200 height=800></iframe><pre></pre><script>
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, meet = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 &&
    Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  const faults = [];
  for (const chart of page.querySelectorAll("svg")) {
    const edge = chart.getBoundingClientRect(), words = [...chart.querySelectorAll("text")].filter(t => t.textContent);
    const boxes = words.map(word => word.getBoundingClientRect());
    boxes.forEach((box, i) => {
      const isOutside = box.left < edge.left || box.right > edge.right || box.bottom > edge.bottom;
      if (isOutside || boxes.slice(0, i).some(other => meet(box, other))) faults.push(words[i].textContent);
    });
  }
  document.querySelector("pre").textContent = btoa(JSON.stringify({
    faults, charts: page.querySelectorAll("svg").length, rows: page.querySelectorAll("tr").length,
    foreign: page.querySelectorAll("img, script, link, [src], [href]").length,
    forwards: page.querySelector("svg").querySelectorAll("[data-kind=forward]").length,
    name: page.querySelector("td:last-child").textContent.replace(/.* (?=<img)/, ""),
  }));
};
frame.src = "page.html";
</script>"""


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return main(["plan", *map(str, arguments)]), out.getvalue()


def plan(*arguments):
    return on_ranks(1, run_command, *arguments, seconds=200)[0]


@pytest.fixture
def target(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return f"{tmp_path / 'model.py'}:build"


def test_the_least_budget_that_is_named_fits(target):
    code, out = plan(target, "--stages=4", "--memory=1MiB")
    assert code == 2
    code, out = plan(target, "--stages=4", "--memory", re.search(r"least that would fit is (\d+) bytes", out)[1])
    assert code == 0
    assert "Measured on this machine's CPU, from one block of each kind" in out
    assert len(re.findall(r"^  \d .* MiB .* \d+% ", out, re.MULTILINE)) == 4


def test_a_model_too_large_for_this_machine(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, dtype="bfloat16", **sizes).save_pretrained(
        tmp_path
    )
    code, out = plan(tmp_path, "--stages=16", "--micro-batches=16")
    assert code == 0
    assert "from shapes and operation counts alone" in out
    # 70.6 billion parameters, at 18 bytes each with masters, gradients and Adam's moments.
    held = sum(map(float, re.findall(r"^  \d+ .* ([\d.]+) GiB", out, re.MULTILINE)))
    assert 1 < held * 2**30 / (70.6e9 * 18) < 1.5


def sizes_by(method, target):
    question = PlanOptions(
        model=target, stages=2, length=1, micro_batch=1, dtype=None, lora=None, method=method, tflops=1, link=1
    )
    layer = ModelProfiler(question).profile(1).layers[1]
    return (*layer.bytes, layer.recompute_cost(Method.CHEAP).saved), layer.times.forward


def test_counting_finds_the_sizes_that_measuring_does(target):
    (counted, seconds), (measured, _) = (on_ranks(1, sizes_by, method, target)[0] for method in ("count", "measure"))
    assert counted == pytest.approx(measured, rel=0.05)
    assert seconds == pytest.approx(2 * 2 * 256 * 128 * 512 / 1e12, rel=0.05)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("stages", [2, 32])
def test_the_page_in_a_browser(target, tmp_path, stages):
    arguments = f"--stages={stages}", f"--micro-batches={max(stages, 8)}", "--memory=100MiB", "--method=count"
    assert plan(target, *arguments, "--html", tmp_path / "page.html")[0] == 0
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *flags.split(), offline, f"--user-data-dir={tmp_path / 'browser'}", tmp_path / "probe.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(base64.b64decode(re.search(r"<pre>(.+)</pre>", dom)[1]))
    assert seen.pop("charts") >= 3
    assert seen == {"faults": [], "rows": stages + 1, "foreign": 0, "forwards": stages, "name": NAME}
