"""The program that each rank runs. Its one argument is the output folder."""

import contextlib
import gc
import json
import math
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from stagewise.api import from_pretrained
from stagewise.cli.finetune.files import ADAPTER, CHECKPOINTS, EVAL_TOKENS, HELD_BACK, RECORD, TOKENS
from stagewise.cli.finetune.history import History
from stagewise.cli.finetune.job import Job, generation_config
from stagewise.cli.finetune.rows import Rows, collate, hardest_row
from stagewise.cli.finetune.samples import Sampler
from stagewise.engine.engine import PipelineEngine
from stagewise.engine.independence import DependentRows
from stagewise.engine.initialize import initialize
from stagewise.engine.planning import OFFLOADING_FITS
from stagewise.errors import CheckpointError, ConfigError, PipelineError
from stagewise.huggingface.loading import default_lora, default_quantization

_FINAL_LR = 0.1  # as a fraction of the peak
_SHOWN = 80  # characters of a sample's prompt
_MAX_SKIPPED_STEPS = 50  # steps in a row with no update. float16 may skip half as many to find its loss scale.


class _Dicts:
    """Rows in the form that the engine packs by itself."""

    def __init__(self, rows: Rows, collate: Callable[[list[np.ndarray]], Any]) -> None:
        self._rows, self._collate = rows, collate

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[0] for name, values in self._collate([self._rows[index]]).items()}


class Training:
    def __init__(self, job: Job) -> None:
        self._job, self._out, self._tokens = job, Path(job.out), 0
        order = np.random.default_rng(job.seed).permutation(job.rows)
        self._validation = Rows(self._out / TOKENS, order[: job.validation])
        if job.eval_rows is not None:
            self._validation = Rows(self._out / EVAL_TOKENS, range(job.eval_rows))
        rows, engine = Rows(self._out / TOKENS, order[job.validation :]), None
        if job.micro_batch is None and not job.mask:
            with contextlib.suppress(DependentRows):
                engine = self._start(rows, None)
            gc.collect()  # frees the model if it was refused
        self._is_auto = engine is not None
        self._engine = self._start(rows, job.micro_batch or 1) if engine is None else engine
        shown = self._validation if len(self._validation) else rows
        self._sampled = [shown[index] for index in range(min(job.samples, len(shown)))]
        self._sampler = Sampler(job, self._engine) if self._sampled else None
        self._history: History | None = None

    def _start(self, rows: Rows, micro_batch: int | None) -> PipelineEngine:
        if not self._job.offload:
            try:
                return self._initialize(rows, micro_batch, offload=False)
            except ConfigError as error:
                if OFFLOADING_FITS not in str(error):
                    raise
            gc.collect()
            if dist.get_rank() == 0:
                tqdm.write("No plan fits the devices alone, so host memory is used too, as with --offload.")
        return self._initialize(rows, micro_batch, offload=True)

    def _initialize(self, rows: Rows, micro_batch: int | None, offload: bool) -> PipelineEngine:
        job, monitors = self._job, self._job.report_to or ()
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = job.dtype or ("bfloat16" if has_bf16 else "float32")
        torch.manual_seed(job.seed)
        model = from_pretrained(
            job.model,
            job.stages,
            default_lora(job.lora, job.lora_alpha, job.lora_dropout, job.lora_targets) if job.lora else None,
            dtype=dtype,
            quantization_config=default_quantization(job.quantize, dtype) if job.quantize else None,
            partition_method="auto",
            example=collate(
                [hardest_row(max(rows.longest(), self._validation.longest()))] * (micro_batch or 1), job.pack, job.mask
            ),
        )
        config = {
            "train_batch_size": job.batch,
            "train_micro_batch_size_per_gpu": micro_batch or "auto",
            "optimizer": {"type": "AdamW", "params": {"lr": job.lr, "weight_decay": job.weight_decay}},
            "bf16": {"enabled": dtype == "bfloat16"},
            "fp16": {"enabled": dtype == "float16"},
            "zero_optimization": {"stage": int(model.mpu().data_parallel_size > 1)},
            "pipeline": {"memory_budget": job.memory or "auto", "shuffle": True, "offload": "auto" if offload else []},
            "tensorboard": {"enabled": "tensorboard" in monitors, "output_path": job.out, "job_name": "tensorboard"},
            "wandb": {"enabled": "wandb" in monitors, "output_path": job.out, "name": self._out.resolve().name},
        }
        if micro_batch is None:
            return initialize(model=model, training_data=_Dicts(rows, self._collate), config=config)[0]
        return initialize(model=model, training_data=rows, collate_fn=self._collate, config=config)[0]

    def _collate(self, rows: list[np.ndarray]) -> Any:
        self._tokens += sum(map(len, rows))
        return collate(rows, self._job.pack, self._job.mask)

    def run(self) -> bool:
        """Return false if a signal stopped the run before its end."""
        job, engine = self._job, self._engine
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The checkpoint's settings replace")  # each step sets the job's
            if engine.load_checkpoint(self._out / CHECKPOINTS)[0]:
                self._print(f"Resuming from step {engine.global_steps}.")
        if engine.global_steps > job.steps:
            raise ConfigError(
                f"{self._out} is at step {engine.global_steps}, past the {job.steps} asked for. Raise --steps or "
                "--epochs, or name another --out."
            )
        self._history = History(self._out, engine.global_steps) if engine.global_rank == 0 else None
        self._validate()
        has_work, at_start, idle = engine.global_steps < job.steps, self._updates(), 0
        quiet, hidden = {} if sys.stderr.isatty() else {"mininterval": 30}, engine.global_rank != 0
        bar = tqdm(total=job.steps, initial=engine.global_steps, unit="step", disable=hidden, **quiet)
        with bar, _noting_signals() as signals:
            while engine.global_steps < job.steps:
                lr = self._learning_rate(engine.global_steps)
                for group in engine.optimizer.param_groups:
                    group.update(lr=lr, weight_decay=job.weight_decay)
                self._tokens, start, updates = 0, time.perf_counter(), self._updates()
                loss = float(engine.train_batch())
                if self._history is not None:
                    self._history.add_step(engine.global_steps, loss, lr)
                # Each replica reads all rows, or its own.
                readers = 1 if self._is_auto else engine.grid.data_parallel_size
                speed = self._tokens * readers / (time.perf_counter() - start)
                bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
                bar.update(engine.global_steps - bar.n)
                if (idle := 0 if self._updates() > updates else idle + 1) == _MAX_SKIPPED_STEPS:
                    raise self._no_update(f"The last {idle} steps")
                is_due = engine.global_steps % job.save_every == 0 or engine.global_steps == job.steps
                is_stopped = any(engine.grid.comm.all_gather_json(bool(signals)))
                # A checkpoint before the first update would mark the skipped steps as done for the next run.
                if (is_due or is_stopped) and self._updates() > at_start:
                    engine.save_checkpoint(self._out / CHECKPOINTS, exclude_frozen_parameters=True, keep=2)
                    if is_stopped:
                        self._print(f"Saved step {engine.global_steps}. Run the same command to resume.")
                    else:
                        self._validate()
                if is_stopped:
                    return False
        if self._updates() == (at_start if has_work else 0):
            raise self._no_update("This run")
        if engine.skipped_steps:
            self._print(f"Warning: {engine.skipped_steps} of {job.steps} steps were skipped for non-finite gradients.")
        engine.save_pretrained(target := self._out / ADAPTER if job.merge else self._out)
        for name in ("adapter_config.json", "adapter_model.safetensors") if job.merge else ():
            (self._out / name).unlink(missing_ok=True)  # of an earlier run without --merge
        # PEFT writes none, but it names the stop tokens that the adapter has learned.
        if job.is_adapter and engine.global_rank == 0 and (settings := generation_config(job.model)):
            settings.to_json_file(target / "generation_config.json")
        if self._history is not None and not self._history.plot():
            self._print("There is no plot of the loss, since Matplotlib is not installed.")
        result = "adapter" if job.merge else f"{'adapter' if job.is_adapter else 'model'} and the tokenizer"
        self._print(f"Saved the {result} in {target}.")
        return True

    def _updates(self) -> int:
        return self._engine.global_steps - self._engine.skipped_steps

    def _no_update(self, subject: str) -> ConfigError:
        cause = (
            "its gradients were not finite. Check the model's weights for inf and nan, lower --lr, or choose --dtype "
            "bfloat16 or float32"
            if self._engine.skipped_steps
            else "its rows had no token to learn. Lower --validation, or give more data"
        )
        return ConfigError(f"{subject} made no update, so no result is saved. Each step was skipped, as {cause}.")

    def _learning_rate(self, step: int) -> float:
        job = self._job
        if step < job.warmup:
            return job.lr * (step + 1) / (job.warmup + 1)
        cosine = (1 + math.cos(math.pi * (step - job.warmup) / (job.steps - job.warmup))) / 2
        return job.lr * (_FINAL_LR + (1 - _FINAL_LR) * cosine)

    def _validate(self) -> None:
        engine, rows, grid = self._engine, self._validation, self._engine.grid
        if count := math.ceil(len(rows) / grid.data_parallel_size):
            places = range(grid.data_parallel_id, count * grid.data_parallel_size, grid.data_parallel_size)
            own = (collate([rows[place] if place < len(rows) else rows[0][:0]], self._job.pack) for place in places)
            loss = float(engine.eval_batch(own, num_micro_batches=count))
            self._print(f"step {engine.global_steps}: validation loss {loss:.4f}")
            if self._history is not None:
                self._history.add_validation(engine.global_steps, loss)
        try:
            self._sample()
        except (ConfigError, PipelineError) as error:
            self._sampler = None
            self._print(f"Warning: no more samples are shown, since generation failed. {error}")
        if self._history is not None and engine.global_steps:
            self._history.plot()

    def _sample(self) -> None:
        for prompt, text in map(self._sampler.sample, self._sampled) if self._sampler else ():
            self._print(f"  sample  {'...' * (len(prompt) > _SHOWN)}{prompt[-_SHOWN:]!r} -> {text!r}")
            if self._history is not None:
                self._history.add_sample(self._engine.global_steps, prompt, text)

    def write_validation_rows(self) -> None:
        """Write the validation rows, so that the saved model can be evaluated on them without stagewise."""
        if self._engine.global_rank == 0:
            batches = (collate([self._validation[row]], self._job.pack) for row in range(len(self._validation)))
            lines = (json.dumps({name: rows[0].tolist() for name, rows in batch.items()}) + "\n" for batch in batches)
            (self._out / HELD_BACK).write_text("".join(lines))

    def _print(self, text: str) -> None:
        if self._engine.global_rank == 0:
            encoding = sys.stdout.encoding or "utf-8"
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Let the step finish after Ctrl-C or SIGTERM."""
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


if __name__ == "__main__":
    try:
        training = Training(Job(**json.loads(Path(sys.argv[1], RECORD).read_text())))
        training.write_validation_rows()
        sys.exit(0 if training.run() else 128 + signal.SIGTERM)
    except (ConfigError, CheckpointError) as error:
        sys.exit(f"stagewise: {error}")
