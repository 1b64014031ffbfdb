"""Everything that can be done, and can go wrong, before any rank starts or any weight is read."""

import dataclasses
import inspect
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from stagewise.errors import ConfigError
from stagewise.huggingface.anatomy import study
from stagewise.huggingface.finetune.records import is_json_lines
from stagewise.huggingface.finetune.rows import write_rows
from stagewise.huggingface.loading import build_hollow, explained
from stagewise.storage.folder import Folder
from stagewise.text import counted

RECORD, CHECKPOINTS, TOKENS = "finetune.json", "checkpoints", ".tokens"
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
    validation: int
    save_every: int
    dtype: str | None
    seed: int
    rows: int
    data_digest: str


def prepare(options: Any, replicas: int) -> Job:
    """Writes the rows and the tokenizer into the output folder."""
    out, is_json = Path(options.out), is_json_lines(options.data)
    name = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    if not (out / RECORD).exists() and any((out / file).exists() for file in ("config.json", "adapter_config.json")):
        raise ConfigError(f"{out} holds a model that this command did not write. Name another --out.")
    model = build_hollow(name, "float32", {})
    anatomy, config = study(model), model.config.get_text_config()
    if not anatomy.shifts:
        raise ConfigError(f"{type(model).__name__} wants its labels shifted. Train it with a script of your own.")
    if options.stages > anatomy.depth + 2:
        raise ConfigError(f"The model has {anatomy.depth + 2} layers, too few for {options.stages} stages.")
    longest = getattr(config, "max_position_embeddings", None) or math.inf
    if (length := options.length or min(_LENGTHS[is_json], longest)) > longest or length < 2:
        raise ConfigError(f"--length must be from 2 to {longest} for this model.")
    if options.pack and is_json and "position_ids" not in inspect.signature(model.forward).parameters:
        raise ConfigError(f"{type(model).__name__} cannot keep packed examples apart. Leave --pack out.")
    with explained(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids) or len(tokenizer) > config.vocab_size:
        raise ConfigError(f"{name!r} has no tokenizer that fits its {config.vocab_size} embeddings. Save one there.")

    (out / TOKENS).mkdir(parents=True, exist_ok=True)
    census = write_rows(options.data, tokenizer, int(length), options.pack, out / TOKENS)
    print(f"{options.data}: {census.tokens:,} tokens in {counted(census.rows, 'row')} of up to {length}.", flush=True)
    if census.cut_off or census.dropped:
        print(f"Cut off at --length: {census.cut_off:,}. Left out, with nothing to learn: {census.dropped:,}.")
    held = options.validation
    held = min(math.ceil(_HELD_BACK_SHARE * census.rows), _MOST_HELD_BACK) if held is None else held
    if census.rows <= held:
        raise ConfigError(f"{options.data} gives too few rows to hold {held} back. Lower --length or --validation.")
    batch = options.batch or max(8, 2 * options.stages) * options.micro_batch * replicas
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
        "pack": options.pack and is_json,
        "validation": held,
        "save_every": options.save_every or min(math.ceil(steps / 4), 200),
        "rows": census.rows,
        "data_digest": census.digest,
    }
    job = Job(**dict[str, Any](given | derived))
    _require_same_run(out, job)
    (out / RECORD).write_text(json.dumps(vars(job), indent=2))
    tokenizer.save_pretrained(out)
    return job


def _require_same_run(out: Path, job: Job) -> None:
    if not ((out / RECORD).exists() and Folder(out / CHECKPOINTS).tags()):
        return
    before = json.loads((out / RECORD).read_text())
    titles = {"model": "model", "data_digest": "text"} | {key: f"--{key}" for key in ("lora", "seed", "validation")}
    for key, title in ({"length": "--length", "pack": "--pack"} | titles).items():
        if before[key] != getattr(job, key):
            raise ConfigError(f"{out} holds a run with another {title}. Give the same to resume it, or another --out.")
