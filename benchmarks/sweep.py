"""Train each of Transformers' classes for several tasks on two stages, and compare with a plain loop in one process.

A model is *built* if a tiny config of it trains in one process, with no randomness. It then *matches* if the loss and
every weight and buffer agree after a step, is *refused* if stagewise raises an error, and is *wrong* otherwise.
"""

import argparse
import copy
import json
import logging
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import pytest
import sweep_models
import torch
import transformers
from transformers.models.auto import modeling_auto

import stagewise

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ranks import on_ranks

TASKS = {
    "sequence-classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "sequence-to-sequence": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "image-text-to-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "speech-to-text": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "speech-ctc": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "audio-classification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
TOLERANCE = 1e-3  # of a tensor's largest update
_built = {}  # on each rank, between `build` and `compare`


def plain_step(model, batches, seed):
    torch.manual_seed(seed)
    total = 0.0
    for batch in copy.deepcopy(batches):
        (loss := model(**batch).loss / len(batches)).backward()
        total += loss.item()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return total, model.state_dict()


def difference(got, want, before):
    """Describe the first tensor that differs by more than rounding, if there is one."""
    if got.keys() != want.keys():
        return f"the names differ in {sorted(got.keys() ^ want.keys())[:3]}"
    updates = {
        name: float((want[name].double() - before[name].double()).abs().max()) for name in want if want[name].numel()
    }
    for name, update in updates.items():
        error = float((got[name].double() - want[name].double()).abs().max())
        rounding = 1e-6 * (float(want[name].double().abs().max()) + min(max(updates.values()), 1.0))
        if not error <= TOLERANCE * update + rounding:
            return f"{name} is off by {error:.1e}, in an update of {update:.1e}"
    return None


def build(task, model_type, class_name):
    """Return the reason if the model cannot be built."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("stagewise").setLevel(logging.WARNING)
    _built.clear()
    try:
        model, batches = sweep_models.build(getattr(transformers, class_name), model_type, task)
        before = copy.deepcopy(model.state_dict())
        loss, want = plain_step(copy.deepcopy(model), batches, seed=1)
        if difference(plain_step(copy.deepcopy(model), batches, seed=2)[1], want, before):
            return "its step is random or not finite"
    except Exception as error:
        return f"{type(error).__name__}: {error}".removeprefix("Unbuildable: ")
    _built.update(model=model, batches=batches, before=before, loss=loss, want=want)
    return None


def compare(folder):
    """Return the verdict and its reason. With a folder, the model is loaded from files, and saved and loaded again."""
    model, batches, before, want = (_built.pop(name) for name in ("model", "batches", "before", "want"))
    arguments = {"example": batches[0], "num_stages": 2, "partition_method": "uniform"}
    if not any(map(torch.is_floating_point, batches[0].values())):  # a language model would be weighted by tokens
        arguments["compute_loss"] = lambda model, batch: model(**batch).loss
    config = {"train_batch_size": len(batches), "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    try:
        if folder:
            model.save_pretrained(folder / "before")
            torch.distributed.barrier()
            split = stagewise.from_pretrained(folder / "before", auto_class=type(model), **arguments)
        else:
            split = stagewise.split(model, **arguments)
        engine, *_ = stagewise.initialize(
            model=split, config=config, optimizer=lambda weights: torch.optim.SGD([{"params": list(weights)}], lr=1.0)
        )
        loss, got = float(engine.train_batch(iter(batches))), engine.full_state_dict()
        if folder:
            engine.save_pretrained(folder / "after")
            got = got and type(model).from_pretrained(folder / "after").state_dict()
    except (stagewise.ConfigError, stagewise.PipelineError) as error:
        return "refused", str(error)
    if loss != pytest.approx(_built["loss"], rel=1e-4):
        return "wrong", f"the loss is {loss}, not {_built['loss']}"
    reason = got and difference(got, want, before)
    return ("wrong", reason) if reason else ("match", "")


def judge(entry, options):
    status = "not built"
    try:
        if reason := on_ranks(2, build, *entry, seconds=options.timeout)[0]:
            return status, reason
        status = "failed"  # a hang, or an error that is not stagewise's
        if options.build_only:
            return "built", ""
        with tempfile.TemporaryDirectory() as folder:
            verdicts = on_ranks(2, compare, options.files and Path(folder), seconds=options.timeout)
        return max(verdicts, key=lambda verdict: verdict[0] != "match")
    except pytest.fail.Exception as error:
        return status, str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression to search for in TASK/CLASS")
    parser.add_argument("--results", type=Path, help="a file that keeps the results, so that a run can be continued")
    parser.add_argument("--again", nargs="*", default=(), help="repeat the models that have these kept results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this time")
    parser.add_argument("--timeout", type=float, default=30, help="seconds to build a model, and to compare it")
    parser.add_argument("--files", action="store_true", help="go through from_pretrained and save_pretrained")
    parser.add_argument("--build-only", action="store_true", help="do not split the models")
    options, start = parser.parse_args(), time.monotonic()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    entries = {
        f"{task}/{name}": (task, model_type, name)
        for task, mapping in TASKS.items()
        for model_type, names in mapping.items()
        for name in ([names] if isinstance(names, str) else names)
        if re.search(options.filter, f"{task}/{name}")
    }
    for key, entry in entries.items():
        if (key not in results or results[key][0] in options.again) and time.monotonic() - start < options.seconds:
            status, reason = results[key] = judge(entry, options)
            if reason:
                print(f"{key}: {status}: {' '.join(reason.split())[:200]}", flush=True)
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))

    counts = {
        task: Counter(results[key][0] for key in entries.keys() & results if entries[key][0] == task) for task in TASKS
    }
    print("| Task | Classes | Built | Match | Refused | Wrong | Hang or crash |")
    for task, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        verdicts = (count[status] for status in ("match", "refused", "wrong", "failed"))
        print("", task, count.total(), count.total() - count["not built"], *verdicts, "", sep=" | ")
    return any(count["wrong"] or count["failed"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
