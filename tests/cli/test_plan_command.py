"""`stagewise plan`, and its page in a real browser."""

import argparse
import base64
import contextlib
import io
import itertools
import json
import re
import resource
import shutil
import subprocess
import sys

import pytest
import transformers
from support.families import tiny_model
from support.ranks import on_fresh_ranks, on_ranks

from stagewise.cli import main
from stagewise.cli.plan import add_arguments
from stagewise.cli.plan.devices import Devices
from stagewise.cli.plan.preview import Previewer
from stagewise.cli.plan.profiler import ModelProfiler, PlanOptions

NAME = "<img src=x onerror=alert(1)>"
MODEL = f"""
import torch
from torch import nn

def build():
    block = type({NAME!r}, (nn.Sequential,), {{}})
    layers = [block(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(40)]
    return layers, nn.MSELoss(), (torch.randn(256, 128), torch.randn(256, 128))

class Net(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.register_buffer("scale", torch.ones(width), persistent=False)

    def forward(self, x):
        first = x = x * self.scale
        for block in self.blocks:
            x = block(x) + first
        return x

def module(width=128, depth=6):
    return Net(width, depth), lambda model, batch: model(batch).square().mean(), torch.randn(256, width)

def twice():
    return Net(128, 6), lambda model, batch: (model(batch) * model(-batch)).mean(), torch.randn(256, 128)

def small_on_meta():
    with torch.device("meta"):
        return module()

def large():
    return module(8192, 40)

def large_on_meta():
    with torch.device("meta"):
        return large()

def checks_values():
    def compute_loss(model, batch):
        assert float(model(batch).detach().square().sum()) > 0
        return model(batch).sum()
    return Net(128, 2), compute_loss, torch.randn(256, 128)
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
    assert 1 < held_bytes(out) / (70.6e9 * 18) < 1.5


@pytest.fixture
def llama(tmp_path):
    """1.07 billion parameters."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 32, "num_hidden_layers": 4}
    transformers.LlamaConfig(vocab_size=256, dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    return tmp_path


def column(out, name):
    """Return each stage's size in GiB, from the table of memory by kind."""
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in out.split("Memory by kind:\n")[1].splitlines())
    cells = [row[header.index(name)].split() for row in itertools.takewhile(lambda row: row[0].isdecimal(), rows)]
    return [float(size) * 1024.0 ** (["B", "KiB", "MiB", "GiB"].index(unit) - 3) for size, unit in cells]


def test_without_stages_it_finds_the_fewest_that_fit(llama):
    code, out = plan(llama, "--memory=12GiB", "--length=128", "--micro-batches=2")
    assert (code, len(column(out, "weights"))) == (0, 2), out
    assert "tokens/s" in out
    assert min(column(out, "headroom")) >= 0
    code, out = plan(llama, "--memory=12GiB", "--length=128", "--micro-batches=2", "--stages=1")
    assert (code, "Add --offload" in out) == (2, True), out
    code, out = plan(llama, "--memory=12GiB", "--length=128", "--micro-batches=2", "--stages=1", "--offload")
    assert (code, column(out, "optimizer")) == (0, [0]), out
    assert (
        plan(
            llama,
            "--memory=12GiB",
            "--length=128",
            "--micro-batches=2",
            "--stages=1",
            "--offload",
            "--host-memory=1GiB",
        )[0]
        == 2
    )


def test_a_smaller_device_gets_less(llama):
    code, out = plan(llama, "--memory=6GiB,20GiB", "--length=128")
    assert code == 0, out
    assert column(out, "weights") == pytest.approx([0.5, 1.5], abs=0.05)


def test_quantized_weights_take_a_quarter(llama):
    options = llama, "--gpu=rtx4090", "--stages=1", "--lora=1", "--length=128"
    (whole,), (quantized,) = (column(plan(*options, *more)[1], "weights") for more in ([], ["--quantize=4bit"]))
    assert (whole, quantized / whole) == pytest.approx((2, 0.26), abs=0.02)


def held_bytes(out):
    return 2**30 * sum(
        map(float, re.findall(r"^  \d+ .* ([\d.]+) GiB", out.partition("Memory by kind")[0], re.MULTILINE))
    )


@pytest.mark.parametrize("method", ["measure", "count"])
@pytest.mark.parametrize("function", ["module", "small_on_meta", "twice"])
def test_any_module(target, tmp_path, function, method):
    page = ["--html", tmp_path / "page.html"] * (function == "twice")
    code, out = plan(target.replace(":build", f":{function}"), "--stages=2", f"--method={method}", *page)
    assert code == 0, out
    assert ("Measured" in out) == (method == "measure")
    assert len(re.findall(r"^  \d .* MiB .* \d+% .*Sequential", out, re.MULTILINE)) == 2


def profiler_of(target, method):
    add_arguments(parser := argparse.ArgumentParser())
    options = PlanOptions(model=target, length=1, micro_batch=1, dtype=None, lora=None, quantize=None, method=method)
    return ModelProfiler(options, Devices.of(parser.parse_args([target, "--stages=2", "--tflops=1", "--link=1"])))


def plan_of(target, stages):
    return Previewer(profiler_of(target, "count"), 8, False).plan(stages)


def test_a_block_that_runs_twice_is_on_one_stage(target):
    found = on_ranks(1, plan_of, target.replace(":build", ":twice"), 3)[0]
    assert (found.layout.placement, found.layout.chunks) == ("loop", 6)
    assert [bound + 8 for bound in found.bounds[:4]] == list(found.bounds[3:])
    code, out = plan(target.replace(":build", ":twice"), "--stages=9")
    assert (code, out) == (2, "stagewise: The model has 8 layers, too few for 9 stages.\n")


def run_and_watch_memory(*arguments):
    """The rise of the peak resident set, in KiB on Linux."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return *run_command(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident set in Linux's unit")
@pytest.mark.parametrize("function", ["large", "large_on_meta"])
def test_a_large_module_is_counted_without_its_memory(target, function):
    arguments = target.replace(":build", f":{function}"), "--stages=4"
    code, out, rise = on_fresh_ranks(1, run_and_watch_memory, *arguments, seconds=200)[0].result
    assert code == 0, out
    assert rise < 2**19  # half of one weight matrix
    # Five tensors for each weight: itself, its gradient, Adam's two moments and the step's temporary.
    assert held_bytes(out) == pytest.approx(40 * 8 * 8192**2 * 4 * 5, rel=0.02)


def test_a_module_that_needs_its_values_is_measured(target):
    code, out = plan(target.replace(":build", ":checks_values"), "--stages=2")
    assert (code, "Measured" in out) == (0, True)
    code, out = plan(target.replace(":build", ":checks_values"), "--stages=2", "--method=count")
    assert (code, "Try --method measure" in out) == (2, True)


@pytest.mark.parametrize("options", [["--method=measure", "--lora=2"], ["--method=count"]])
def test_a_language_model_that_needs_the_general_splitter(tmp_path, options):
    tiny_model("gemma3n_text").config.save_pretrained(tmp_path)
    code, out = plan(tmp_path, "--stages=2", "--length=16", *options)
    assert code == 0, out
    assert "Gemma3nTextDecoderLayer" in out


def sizes_by(method, target):
    layer = profiler_of(target, method).profile(1, 2).layers[1]
    return (*layer.bytes, *(cost.saved for _, cost in layer.recompute)), layer.times.forward


@pytest.mark.parametrize("function", ["build", "module"])
def test_counting_finds_the_sizes_that_measuring_does(target, function):
    target = target.replace(":build", f":{function}")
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
    assert seen == {"faults": [], "rows": 2 * (stages + 1), "foreign": 0, "forwards": stages, "name": NAME}
