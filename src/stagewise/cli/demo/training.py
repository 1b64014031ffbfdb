"""The program that each demo rank runs: `python -m stagewise.cli.demo.training TEXT STEPS`."""

import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import stagewise
from stagewise.cli.demo import gpt
from stagewise.cli.demo.comparison import Run, show
from stagewise.cli.demo.meter import ActivationMeter

ROWS, MICRO_BATCHES, SEED = 4, 4, 0


def micro_batches(text: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    windows, generator = text.unfold(0, gpt.CONTEXT + 1, 1), torch.Generator().manual_seed(SEED)
    while True:
        rows = windows[torch.randint(len(windows), (ROWS,), generator=generator)].long()
        yield rows[:, :-1], rows[:, 1:]


def train(text: Tensor, steps: int, use_reentrant: bool) -> Run | None:
    """Train once, and return the result on rank 0, which is stage 0."""
    torch.manual_seed(SEED)
    meter = ActivationMeter()
    first_stage = [*gpt.FIRST_STAGE, meter.take_reading]
    model = stagewise.PipelineModule(
        [*first_stage, *gpt.SECOND_STAGE], num_stages=2, loss_fn=gpt.next_byte_loss, partition_method=[len(first_stage)]
    )
    meter.parameters = list(model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "optimizer": {"type": "Adam", "params": {"lr": 5e-3}},
        "pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": use_reentrant},
    }
    is_first_stage = model.stage_id == 0
    if is_first_stage:
        print()
    engine, *_ = stagewise.initialize(model=model, config=config)

    data, losses = micro_batches(text), []
    title = f"use_reentrant: {str(use_reentrant).lower()}"
    # A log file keeps every redrawing of the bar.
    pause = 0.1 if sys.stderr.isatty() else 2.0
    with tqdm(range(steps), desc=title, unit="step", disable=not is_first_stage, mininterval=pause) as bar:
        for step in bar:
            # The meter slows every operation, and all steps are alike, so it watches one.
            with meter if is_first_stage and step == steps - 1 else contextlib.nullcontext():
                loss = engine.train_batch(data)
            losses.append(float(loss))
            bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    weights = engine.full_state_dict()
    engine.destroy()
    return None if weights is None else Run(losses, weights, meter.most_bytes)


def main(path: str, steps: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback here
    # The reentrant run's warning is expected, and must not break the progress bar.
    warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
    text = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
    reentrant, non_reentrant = train(text, steps, True), train(text, steps, False)
    torch.distributed.destroy_process_group()
    return show(reentrant, non_reentrant) if reentrant and non_reentrant else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
