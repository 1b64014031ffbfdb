"""Validate the options and tokenize the data, before any rank starts or any weight is read."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from stagewise.checkpointer.directory import CheckpointDirectory
from stagewise.checkpointer.manifest import Checkpoint
from stagewise.cli.arguments import require_extra
from stagewise.cli.finetune import first_format
from stagewise.cli.finetune.files import (
    ADAPTER,
    CHECKPOINTS,
    EVAL_TOKENS,
    HELD_BACK,
    HISTORY,
    PLOT,
    RECORD,
    SAMPLES,
    SETTINGS,
    TOKENS,
)
from stagewise.cli.finetune.options import write_file
from stagewise.cli.finetune.records import has_records
from stagewise.cli.finetune.rows import DatasetStats, Rows, describe, write_rows
from stagewise.cli.finetune.suitability import require_suitable
from stagewise.cli.finetune.templates import Template
from stagewise.cli.finetune.tokens import tokenized
from stagewise.errors import ConfigError
from stagewise.huggingface.loading import build_empty, default_lora, find_adapter, stored_quantization, wrap_load_errors
from stagewise.huggingface.preparing import row_format_of
from stagewise.utils.text import counted, listed

_RESULTS = "config.json", "generation_config.json", "adapter_config.json", "model.safetensors*", "model-*-of-*"
_REPORTS = HELD_BACK, HISTORY, PLOT, SAMPLES, SETTINGS
_WRITTEN = *_RESULTS, *_REPORTS, CHECKPOINTS, "tokenizer*", "chat_template.jinja", "vocab.*", "merges.txt"
_LORA_OPTIONS = "lora_alpha", "lora_dropout", "lora_targets"
_HELD_BACK_SHARE, _MOST_HELD_BACK = 0.05, 32
_LENGTHS = {False: 512, True: 2048}  # by whether the data is records
_FORMAT = 2  # of finetune.json. A change to any data's tokens needs a new one, or a half-done run cannot resume.


@dataclass(frozen=True, kw_only=True)
class Job:
    """The command's options, with the defaults filled in."""

    model: str
    out: str
    stages: int
    steps: int
    lora: int | None  # the rank of a new adapter
    is_adapter: bool
    memory: int | None
    quantize: str | None
    offload: bool
    lr: float
    warmup: int
    weight_decay: float
    batch: int
    micro_batch: int | None  # None for automatic micro-batches
    length: int
    pack: bool
    mask: bool
    validation: int
    save_every: int
    dtype: str | None
    seed: int
    rows: int
    data_digest: str
    date: str  # the current time as seen by the chat template
    format: int
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: list[str] | None
    merge: bool
    eval_rows: int | None  # None unless there is --eval-data
    samples: int
    report_to: list[str] | None


def prepare(options: Any) -> Job:
    """Write the rows and the tokenizer into the output folder."""
    out, data = Path(options.out), options.data
    name = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    before = _run_to_resume(out, bool(options.merge))
    is_old = first_format.holds_run(out)
    if is_old and not Path(data).is_file():
        raise _another_run(out, "text")
    is_records = (first_format.has_records if is_old else has_records)(data)
    base, adapter = find_adapter(name, {})
    if adapter is not None:
        _require_same_rank(adapter, options.lora)
    lora = None if adapter else options.lora
    for key in (key for key in _LORA_OPTIONS if getattr(options, key) is not None and not lora):
        fix = f"{name!r} is an adapter, which has its own." if adapter else "Add --lora RANK."
        raise ConfigError(f"{_flag(key)} is for a new adapter. {fix}")
    lora_options = [getattr(options, key) for key in _LORA_OPTIONS]
    model = build_empty(base, "float32", {})
    config, pack = model.config.get_text_config(), options.pack and is_records
    is_quantized = stored_quantization(model) is not None
    if options.quantize and is_quantized:
        raise ConfigError(f"{base!r} is quantized already. Leave --quantize out.")
    if (options.quantize or is_quantized) and not (lora or adapter):
        raise ConfigError("Quantized weights cannot be trained. Add --lora RANK, to train adapters beside them.")
    # A run that was merged stays so, since Transformers would apply a later adapter to the merged model beside it.
    merges = bool(options.merge or before.get("merge"))
    if merges and (is_quantized or not (lora or adapter) or base == adapter):
        raise ConfigError(
            "--merge needs --lora or an adapter's own folder, and a base model whose files are not quantized."
        )
    require_suitable(model, options.stages, pack, default_lora(lora, *lora_options) if lora else None)
    longest = getattr(config, "max_position_embeddings", None) or math.inf
    if (length := int(options.length or min(_LENGTHS[is_records], longest))) > longest or length < 2:
        raise ConfigError(f"--length must be from 2 to {longest} for this model.")
    tokenizer, stop_ids = _tokenizer(name, base), (generation_config(name) or model.generation_config).eos_token_id

    def write(date: datetime) -> DatasetStats:
        template = Template(tokenizer, stop_ids, date)
        records = first_format.tokenized(data, template) if is_old else tokenized(data, template, length)
        return write_rows(data, records, not is_records, config.vocab_size, length, pack, out / TOKENS)

    (out / TOKENS).mkdir(parents=True, exist_ok=True)
    if is_old:
        _require_same_run(out, before, {"length": length, "pack": pack, "model": name})
        date, stats = _write_format_1(out, before, tokenizer, write)
    else:
        stats = write(date := datetime.fromisoformat(before["date"]) if before else datetime.now())
    print(f"{data}: {stats.tokens:,} tokens in {counted(stats.rows, 'row')} of up to {length}.", flush=True)
    if stats.truncated or stats.dropped:
        print(f"Cut off at --length: {stats.truncated:,}. Left out, with nothing to learn: {stats.dropped:,}.")
    if not stats.rows:
        raise ConfigError(f"{data} leaves nothing to learn in rows of --length {length}.")
    held, eval_rows = options.validation, None
    if options.eval_data is not None:
        source, is_stream = options.eval_data, not has_records(options.eval_data)
        (out / EVAL_TOKENS).mkdir(exist_ok=True)
        records = tokenized(source, Template(tokenizer, stop_ids, date), length)
        if not (
            found := write_rows(source, records, is_stream, config.vocab_size, length, pack, out / EVAL_TOKENS).rows
        ):
            raise ConfigError(f"{source} leaves nothing to evaluate in rows of --length {length}.")
        held, eval_rows = 0, found if held is None else min(held, found)
    held = min(math.ceil(_HELD_BACK_SHARE * stats.rows), _MOST_HELD_BACK) if held is None else held
    if stats.rows <= held:
        raise ConfigError(f"{data} gives too few rows to hold {held} back. Lower --length or --validation.")
    # A run that began with micro-batches of a fixed size goes on with them.
    is_fixed = before.get("micro_batch") is not None or length > row_format_of(model).longest
    micro_batch = options.micro_batch or (1 if is_fixed else None)
    at_once = (micro_batch or 1) * options.replicas
    if (batch := options.batch or before.get("batch") or max(8, 2 * options.stages) * at_once) % at_once:
        raise ConfigError(f"{out} holds a run with --batch {batch}, which --micro-batch × --replicas must divide.")
    steps = options.steps or math.ceil((options.epochs or 1) * (stats.rows - held) / batch)
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Job)}
    derived = {
        "model": name,
        "out": str(out),
        "steps": steps,
        "lora": lora,
        "is_adapter": bool(lora or adapter),
        "lr": options.lr or (3e-4 if lora or adapter else 5e-5),
        "warmup": min(steps // 20, 100) if options.warmup is None else options.warmup,
        "batch": batch,
        "micro_batch": micro_batch,
        "length": length,
        "pack": pack,
        "mask": bool(getattr(config, "output_router_logits", False)) and not pack,
        "validation": held,
        "save_every": options.save_every or min(math.ceil(steps / 4), 200),
        "rows": stats.rows,
        "data_digest": stats.digest,
        "date": date.isoformat(),
        "format": 1 if is_old else _FORMAT,
        "merge": merges,
        "eval_rows": eval_rows,
    }
    job = Job(**dict[str, Any](given | derived))
    _require_same_run(out, before, vars(job))
    if before and before.get("quantize") != job.quantize:
        raise _another_run(out, "--quantize")
    if before and lora:
        old, new = default_lora(lora, *map(before.get, _LORA_OPTIONS)), default_lora(lora, *lora_options)
        for key, field in zip(_LORA_OPTIONS, ("lora_alpha", "lora_dropout", "target_modules"), strict=True):
            if getattr(old, field) != getattr(new, field):
                raise _another_run(out, _flag(key))
    example = describe(Rows(out / TOKENS, [0])[0], tokenizer)
    encoding = sys.stdout.encoding or "utf-8"
    print(f"The first row:\n{example.encode(encoding, 'backslashreplace').decode(encoding)}", flush=True)
    if changes := _changes(before, job):
        print(f"Changed since the last run in {out}: {', '.join(changes)}.", flush=True)
    (out / RECORD).write_text(json.dumps(vars(job), indent=2))
    resolved = vars(job) | {"out": out, "validation": options.validation if eval_rows is not None else held}
    write_file(out / SETTINGS, options, resolved | {"lora_alpha": options.lora_alpha or (lora and 2 * lora)})
    tokenizer.save_pretrained(out)
    return job


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _require_same_rank(adapter: str, lora: int | None) -> None:
    """Training continues on the existing adapter, so --lora must match its rank."""
    require_extra("peft")
    import peft

    with wrap_load_errors(adapter):
        rank = getattr(peft.PeftConfig.from_pretrained(adapter), "r", None)
    if lora not in (None, rank):
        raise ConfigError(
            f"{adapter!r} has an adapter that is not of rank {lora}. Omit --lora, or name its base model."
        )


def _tokenizer(name: str, base: str) -> Any:
    """Load the tokenizer, from the base model if the adapter's folder has none."""
    has_own = name == base or any(_has(name, file) for file in ("tokenizer_config.json", "tokenizer.json"))
    with wrap_load_errors(source := name if has_own else base):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"{source!r} has no tokenizer. Save one there.")
    return tokenizer


def _has(name: str, file: str) -> bool:
    with contextlib.suppress(OSError):
        return cached_file(name, file) is not None
    return False


def generation_config(name: str) -> Any:
    """Return the adapter's generation config, else its base model's, else None."""
    for source in dict.fromkeys((name, find_adapter(name, {})[0])):
        with contextlib.suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(source)
    return None


def _write_format_1(
    out: Path, before: dict[str, Any], tokenizer: Any, write: Callable[[datetime], DatasetStats]
) -> tuple[datetime, DatasetStats]:
    """Write the rows of a format 1 run, and check that they match its digest."""
    if "date" in before:
        dates = [datetime.fromisoformat(before["date"])]
    else:
        oldest = Checkpoint(out / CHECKPOINTS / CheckpointDirectory(out / CHECKPOINTS).tags()[-1])
        times = map(datetime.fromtimestamp, (oldest.content["saved_at"] / 1e9, (out / RECORD).stat().st_mtime))
        dates = first_format.likely_dates(tokenizer, out / HELD_BACK, list(times))
    for date in dates:
        try:
            stats = write(date)
        except OSError:
            raise
        except Exception:  # data that cannot be read that way is not the run's
            break
        if stats.digest == before["data_digest"]:
            print(
                f"An earlier version of stagewise began the run in {out}, which keeps that version's tokens. Check "
                "the row below, and start anew in another --out if it is wrong."
            )
            return date, stats
    raise _another_run(out, "text")


def _run_to_resume(out: Path, merges: bool) -> dict[str, Any]:
    """Return the saved options of the run to resume, or an empty dict if the folder is free for a new run."""
    is_ours = (out / RECORD).exists()
    if is_ours and CheckpointDirectory(out / CHECKPOINTS).tags():
        return json.loads((out / RECORD).read_text())
    patterns = *(_RESULTS if is_ours else _WRITTEN), *[ADAPTER] * merges
    if found := [path.name for pattern in patterns for path in out.glob(pattern)]:
        what = "a finished model, and no checkpoint to resume" if is_ours else "files that this command did not write"
        raise ConfigError(f"{out} holds {what}. A run would overwrite {listed(found)}, so name another --out.")
    return {}


def _require_same_run(out: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    titles = {
        "length": "--length",
        "pack": "--pack",
        "model": "model",
        "data_digest": "text",
        "validation": "--validation or --eval-data",
    }
    for key, title in (titles | {key: f"--{key}" for key in ("lora", "seed", "batch")}).items():
        if before and key in now and before[key] != now[key]:
            raise _another_run(out, title)


def _another_run(out: Path, title: str) -> ConfigError:
    return ConfigError(f"{out} holds a run with another {title}. Give the same to resume it, or another --out.")


def _changes(before: dict[str, Any], job: Job) -> list[str]:
    """List the changed options. They take effect even if an option was only omitted this time."""
    return [
        f"{_flag(key)} from {before[key] if before[key] is not None else 'its default'} to "
        f"{now if now is not None else 'its default'}"
        for key in ("steps", "lr", "warmup", "weight_decay", "dtype")
        if before and before[key] != (now := getattr(job, key))
    ]
