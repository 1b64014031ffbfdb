"""Stage 0's peak memory for a GPT on 2 stages × 2 replicas × 2 shards, with use_reentrant true and false."""

import itertools

import torch
import torch.nn.functional as F
from harness import MIB, on_ranks, resting_bytes, rise_during
from torch import nn

import stagewise

VOCABULARY, WIDTH, HEAD, LENGTH, ROWS = 512, 128, 32, 256, 8
STYLES = {"*[qkv]": "colwise", "*up": "colwise", "*out": "rowwise", "*down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.first(x)
        heads = (part(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def peak(interval, use_reentrant):
    """The first checkpointed block starts at the embedding, and so takes token ids."""
    torch.manual_seed(0)
    layers = [nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(6)), nn.Linear(WIDTH, VOCABULARY)]
    model = stagewise.PipelineModule(
        layers,
        topology=stagewise.PipeModelDataParallelTopology(2, 2, 2),
        loss_fn=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        partition_method="uniform",
        tensor_parallel=STYLES,
    )
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": 4,
        "optimizer": {"type": "Adam"},
        "zero_optimization": {"stage": 1},
        "pipeline": {"activation_checkpoint_interval": interval, "use_reentrant": use_reentrant},
    }
    engine, *_ = stagewise.initialize(model=model, config=config)
    batches = itertools.repeat(torch.randint(VOCABULARY, (2, ROWS, LENGTH)).unbind())
    engine.train_batch(batches), engine.train_batch(batches)
    return resting_bytes(list(model.parameters())) + rise_during(lambda: engine.train_batch(batches))


if __name__ == "__main__":
    for interval in (1, 2, 4):
        peaks = [max(on_ranks(8, "memory", peak, interval, flag)[:4]) / MIB for flag in (True, False)]
        print(
            f"interval {interval}: true {peaks[0]:.1f} MiB, false {peaks[1]:.1f} MiB ({peaks[1] / peaks[0] - 1:+.0%})"
        )
