"""Train a hand-written GPT on bytes. The model is an ordinary module that knows nothing about pipelines.

stagewise run --ranks 2 examples/gpt.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import stagewise

VOCABULARY, LENGTH, HEAD_WIDTH, ROWS = 256, 64, 16, 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def compute_loss(model: GPT, rows: Tensor) -> Tensor:
    logits, targets = model(rows[:, :-1]), rows[:, 1:]
    stagewise.report("accuracy", (logits.argmax(-1) == targets).float().mean())
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build(width: int = 64, depth: int = 4) -> tuple:
    """`stagewise plan` and `stagewise verify` take this function too, as examples/gpt.py:build."""
    return GPT(width, depth), compute_loss, torch.randint(VOCABULARY, (ROWS, LENGTH + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to learn (Python's own documentation)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--depth", type=int, default=4)
    options = parser.parse_args()

    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().unfold(0, LENGTH + 1, LENGTH)

    stagewise.init_distributed()
    torch.manual_seed(0)
    model, _, example = build(options.width, options.depth)
    model = stagewise.split(model, dist.get_world_size(), example=example, compute_loss=compute_loss)
    config = {
        "train_batch_size": 4 * ROWS,
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "pipeline": {"shuffle": True},
        "steps_per_print": 10,
    }
    engine, *_ = stagewise.initialize(model=model, training_data=list(rows), config=config)
    for _ in range(options.steps):
        engine.train_batch()


if __name__ == "__main__":
    main()
