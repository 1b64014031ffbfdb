"""Train AlexNet as a pipeline on CIFAR-10, and measure its accuracy on the whole test set.

    stagewise run --ranks 2 examples/cifar10.py cifar-10-batches-bin --epochs 5

The folder is the "binary version" of CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
With more ranks than --stages, the pipeline is replicated.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from tqdm import trange

import stagewise
from stagewise import LayerSpec

CLASSES = 10
RECORD_BYTES = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes
TEST_ROWS = 100  # in each micro-batch of the test set, at most
CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 5e-4}},
    "pipeline": {"shuffle": True},
}


class DataError(Exception):
    """The folder does not hold CIFAR-10's binary files, or one is damaged."""


def read_records(path: Path) -> Tensor:
    try:
        data = bytearray(path.read_bytes())
    except OSError as error:
        raise DataError(f"'{path}' cannot be read: {error.strerror}.") from None
    if not data or len(data) % RECORD_BYTES:
        raise DataError(
            f"'{path}' has {len(data):,} bytes, but must hold one or more records of {RECORD_BYTES:,}. "
            "It is cut short or of another format: unpack it again."
        )
    records = torch.frombuffer(data, dtype=torch.uint8).view(-1, RECORD_BYTES)
    if wrong := (records[:, 0] >= CLASSES).nonzero().flatten().tolist():
        raise DataError(
            f"'{path}' is damaged: record {wrong[0] + 1} has the label {int(records[wrong[0], 0])}, but labels go "
            f"from 0 to {CLASSES - 1}."
        )
    return records


def read_folder(folder: Path) -> tuple[TensorDataset, TensorDataset]:
    """The training set, from whichever of its files are there, and the test set."""
    if not folder.is_dir():
        raise DataError(f"'{folder}' is not a folder. Name the one that holds data_batch_1.bin.")
    training_files = sorted(folder.glob("data_batch_*.bin"))
    if not training_files:
        raise DataError(f"'{folder}' holds no data_batch_*.bin. Name the folder of CIFAR-10's binary version.")

    def dataset(paths: list[Path]) -> TensorDataset:
        records = torch.cat([read_records(path) for path in paths])
        return TensorDataset(records[:, 1:].view(-1, 3, 32, 32), records[:, 0].long())

    return dataset(training_files), dataset([folder / "test_batch.bin"])


def alexnet() -> list[object]:
    """Specs, modules and functions can all be layers. A rank builds only its own specs."""
    return [
        lambda images: (images.float() - 120) / 64,
        LayerSpec(nn.Conv2d, 3, 64, kernel_size=11, stride=4, padding=5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        LayerSpec(nn.Conv2d, 64, 192, kernel_size=5, padding=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        LayerSpec(nn.Conv2d, 192, 384, kernel_size=3, padding=1),
        nn.ReLU(inplace=True),
        LayerSpec(nn.Conv2d, 384, 256, kernel_size=3, padding=1),
        nn.ReLU(inplace=True),
        LayerSpec(nn.Conv2d, 256, 256, kernel_size=3, padding=1),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        LayerSpec(nn.Linear, 256, CLASSES),
    ]


def loss_and_accuracy(logits: Tensor, labels: Tensor) -> stagewise.Mean:
    # Totals and counts, so that a short micro-batch weighs only as much as its rows.
    stagewise.report("accuracy", stagewise.Mean((logits.argmax(1) == labels).sum(), len(labels)))
    return stagewise.Mean(cross_entropy(logits, labels, reduction="sum"), len(labels))


def accuracy_on(dataset: TensorDataset, engine: stagewise.PipelineEngine) -> float:
    """Each image counts once. Every replica must run the same number of micro-batches, whatever their sizes."""
    replica, replicas = engine.grid.get_data_parallel_rank(), engine.grid.get_data_parallel_world_size()
    count = math.ceil(len(dataset) / (TEST_ROWS * replicas))
    shares = [tensor[replica::replicas].tensor_split(count) for tensor in dataset.tensors]
    engine.eval_batch(zip(*shares, strict=True), num_micro_batches=count)
    return engine.metrics["accuracy"]


def train(training_set: TensorDataset, test_set: TensorDataset, stages: int, epochs: int) -> None:
    torch.manual_seed(0)
    model = stagewise.PipelineModule(alexnet(), num_stages=stages, loss_fn=loss_and_accuracy)
    engine, *_ = stagewise.initialize(model=model, training_data=training_set, config=CONFIG)
    speaks = engine.global_rank == 0
    if speaks:
        print(f"{len(training_set):,} training images, {len(test_set):,} test images")
    steps = math.ceil(len(training_set) / engine.train_batch_size())
    for epoch in range(1, epochs + 1):
        start = time.monotonic()
        bar = trange(steps, desc=f"epoch {epoch}", leave=False, disable=not (speaks and sys.stderr.isatty()))
        loss = sum(float(engine.train_batch()) for _ in bar) / steps
        accuracy = accuracy_on(test_set, engine)
        if speaks:
            print(f"epoch {epoch}: loss {loss:.3f}, test accuracy {accuracy:.2%}, {time.monotonic() - start:.0f} s")
    engine.destroy()
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data_batch_*.bin and test_batch.bin")
    parser.add_argument("--epochs", type=int, default=5, help="default: 5")
    parser.add_argument("--stages", type=int, default=os.environ.get("WORLD_SIZE", "1"), help="default: one a rank")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        train(*read_folder(options.folder), options.stages, options.epochs)
    except (DataError, stagewise.ConfigError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
