"""Merge a trained adapter into its base model."""

import os
import tempfile
from pathlib import Path

import transformers
from torch import nn

from stagewise.cli.finetune.files import ADAPTER
from stagewise.cli.finetune.job import Job, generation_config
from stagewise.huggingface.companions import copy_companions, sources_of
from stagewise.huggingface.loading import find_adapter, wrap_load_errors


def merge(job: Job) -> None:
    """This runs after the ranks have ended, on the CPU, in the dtype in which the base model is stored."""
    import peft

    out, base = Path(job.out), find_adapter(job.model, {})[0]
    with wrap_load_errors(base):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto", device_map=None)
    sources = sources_of(model)
    table, head = ends = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = peft.PeftModel.from_pretrained(model, out / ADAPTER, torch_device="cpu")
    is_end_adapted = ends != (model.get_input_embeddings(), model.get_output_embeddings())
    if is_end_adapted and head is not None and head.weight is table.weight:  # one's update must not reach the other
        head.weight, model.config.tie_word_embeddings = nn.Parameter(head.weight.detach().clone()), False
    merged = adapted.merge_and_unload(safe_merge=True)
    merged.generation_config = generation_config(job.model) or merged.generation_config
    with tempfile.TemporaryDirectory(prefix=".stagewise-", dir=out) as staging:
        merged.save_pretrained(staging)
        copy_companions(sources, Path(staging), False)
        (out / "config.json").unlink(missing_ok=True)  # so that a crash leaves no loadable mix of two models
        for path in out.glob("model*.safetensors*"):
            path.unlink()
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == "config.json"):
            if not (out / path.name).exists() or path.name == "generation_config.json":
                os.replace(path, out / path.name)
    print(f"Saved the merged model in {out}.")
