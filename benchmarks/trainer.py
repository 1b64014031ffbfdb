"""SmolLM2-135M-Instruct with LoRA: a step of TRL's `SFTTrainer` on one rank, and pipelined on two."""

import itertools
import os
import statistics
import sys
import tempfile
import time

import datasets
import peft
import transformers
import trl
from harness import on_ranks

import stagewise

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, MICRO_BATCHES, STEPS, ROUNDS, TARGET = 128, 8, 4, 2, 1.5


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def train(stages):
    """The time of each step but the first, and the losses."""
    os.environ["TRL_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    rows = [{"input_ids": list(range(100 + row, 100 + row + LENGTH))} for row in range(MICRO_BATCHES * STEPS)]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": MICRO_BATCHES, "max_steps": STEPS}
    with tempfile.TemporaryDirectory() as out:
        arguments = trl.SFTConfig(out, **sizes, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no")
        trainer = (stagewise.pipelined(trl.SFTTrainer, stages) if stages > 1 else trl.SFTTrainer)(
            NAME,
            args=arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[clock := Clock()],
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:STEPS]]
    return [later - earlier for earlier, later in itertools.pairwise(clock.times)], losses


if __name__ == "__main__":
    times, losses = {1: [], 2: []}, {}
    for _, stages in itertools.product(range(ROUNDS), times):
        own, losses[stages] = on_ranks(stages, "time", train, stages)[0]
        times[stages] += own
    plain, split = map(statistics.median, times.values())
    difference = max(abs(one - other) for one, other in zip(*losses.values(), strict=True))
    print(f"plain {plain:.2f} s, two stages {split:.2f} s: {plain / split:.2f}× (target {TARGET})")
    print(f"the losses differ by up to {difference:.1e}")
    sys.exit(plain / split < TARGET or difference > 1e-4)
