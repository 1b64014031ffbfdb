"""Everything that can be done, and can go wrong, before any rank starts or any weight is read."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from stagewise.errors import ConfigError
from stagewise.huggingface.finetune.records import is_json_lines
from stagewise.huggingface.finetune.rows import write_rows
from stagewise.huggingface.finetune.suitability import require_suitable
from stagewise.huggingface.loading import build_hollow, explained
from stagewise.storage.folder import Folder
from stagewise.text import counted, listed

RECORD, CHECKPOINTS, TOKENS, HELD_BACK = "finetune.json", "checkpoints", ".tokens", "validation.jsonl"
_RESULTS = "config.json", "generation_config.json", "adapter_config.json", "model.safetensors*", "model-*-of-*"
_WRITTEN = *_RESULTS, CHECKPOINTS, HELD_BACK, "tokenizer*", "chat_template.jinja", "vocab.*", "merges.txt"
_HELD_BACK_SHARE, _MOST_HELD_BACK = 0.05, 32
_LENGTHS = {False: 512, True: 2048}  # by whether the data is JSON Lines


@dataclass(frozen=True, kw_only=True)
class Job:
    """The command's options, with the defaults filled in."""

    model: str
    out: str
    stages: int
    steps: int
    lora: int | None
    memory: int | None
    lr: float
    warmup: int
    weight_decay: float
    batch: int
    micro_batch: int
    length: int
    pack: bool
    mask: bool
    validation: int
    save_every: int
    dtype: str | None
    seed: int
    rows: int
    data_digest: str


def prepare(options: Any) -> Job:
    """Writes the rows and the tokenizer into the output folder."""
    out, is_json = Path(options.out), is_json_lines(options.data)
    name = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    before = _run_to_resume(out)
    model = build_hollow(name, "float32", {})
    config, pack = model.config.get_text_config(), options.pack and is_json
    require_suitable(model, options.stages, pack, options.lora)
    longest = getattr(config, "max_position_embeddings", None) or math.inf
    if (length := options.length or min(_LENGTHS[is_json], longest)) > longest or length < 2:
        raise ConfigError(f"--length must be from 2 to {longest} for this model.")
    with explained(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"{name!r} has no tokenizer. Save one there.")

    (out / TOKENS).mkdir(parents=True, exist_ok=True)
    census = write_rows(options.data, tokenizer, config.vocab_size, int(length), pack, out / TOKENS)
    print(f"{options.data}: {census.tokens:,} tokens in {counted(census.rows, 'row')} of up to {length}.", flush=True)
    if census.cut_off or census.dropped:
        print(f"Cut off at --length: {census.cut_off:,}. Left out, with nothing to learn: {census.dropped:,}.")
    held = options.validation
    held = min(math.ceil(_HELD_BACK_SHARE * census.rows), _MOST_HELD_BACK) if held is None else held
    if census.rows <= held:
        raise ConfigError(f"{options.data} gives too few rows to hold {held} back. Lower --length or --validation.")
    at_once = options.micro_batch * options.replicas
    if (batch := options.batch or before.get("batch") or max(8, 2 * options.stages) * at_once) % at_once:
        raise ConfigError(f"{out} holds a run with --batch {batch}, which --micro-batch × --replicas must divide.")
    steps = options.steps or math.ceil((options.epochs or 1) * (census.rows - held) / batch)
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Job)}
    derived = {
        "model": name,
        "out": str(out),
        "steps": steps,
        "lr": options.lr or (3e-4 if options.lora else 5e-5),
        "warmup": min(steps // 20, 100) if options.warmup is None else options.warmup,
        "batch": batch,
        "length": length,
        "pack": pack,
        "mask": bool(getattr(config, "output_router_logits", False)) and not pack,
        "validation": held,
        "save_every": options.save_every or min(math.ceil(steps / 4), 200),
        "rows": census.rows,
        "data_digest": census.digest,
    }
    job = Job(**dict[str, Any](given | derived))
    _require_same_run(before, job)
    (out / RECORD).write_text(json.dumps(vars(job), indent=2))
    tokenizer.save_pretrained(out)
    return job


def _run_to_resume(out: Path) -> dict[str, Any]:
    """Its record, or nothing if the folder is free for a new run."""
    is_ours = (out / RECORD).exists()
    if is_ours and Folder(out / CHECKPOINTS).tags():
        return json.loads((out / RECORD).read_text())
    if found := [path.name for pattern in (_RESULTS if is_ours else _WRITTEN) for path in out.glob(pattern)]:
        what = "a finished model, and no checkpoint to resume" if is_ours else "files that this command did not write"
        raise ConfigError(f"{out} holds {what}. A run would overwrite {listed(found)}, so name another --out.")
    return {}


def _require_same_run(before: dict[str, Any], job: Job) -> None:
    titles = {"length": "--length", "pack": "--pack", "model": "model", "data_digest": "text"}
    for key, title in (titles | {key: f"--{key}" for key in ("lora", "seed", "validation", "batch")}).items():
        if before and before[key] != getattr(job, key):
            raise ConfigError(
                f"{job.out} holds a run with another {title}. Give the same to resume it, or another --out."
            )
