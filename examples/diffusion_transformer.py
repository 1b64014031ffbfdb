"""Train a small diffusion transformer (DiT) from diffusers to denoise pictures of stripes.

stagewise run --ranks 2 examples/diffusion_transformer.py
"""

import argparse
import math

import diffusers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

import stagewise

SIZE, CLASSES, HEAD_WIDTH, ROWS = 8, 2, 16, 8
SCHEDULER = diffusers.DDPMScheduler()


def sample() -> tuple[Tensor, Tensor]:
    """Return a picture of horizontal or vertical stripes, and its class."""
    label, phase = torch.randint(CLASSES, ()), 2 * math.pi * torch.rand(())
    stripes = torch.sin(torch.arange(SIZE) + phase).expand(1, SIZE, SIZE)
    return (stripes.mT if label else stripes).contiguous(), label


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    """Every stage runs this function, and all see the same noise and timesteps."""
    images, labels = batch
    noise = torch.randn_like(images)
    timesteps = torch.randint(SCHEDULER.config.num_train_timesteps, (len(images),), device=images.device)
    noisy = SCHEDULER.add_noise(images, noise, timesteps)
    return F.mse_loss(model(noisy, timestep=timesteps, class_labels=labels).sample, noise)


def build(width: int = 64, depth: int = 4) -> tuple:
    """`stagewise plan` and `stagewise verify` take this function too, as examples/diffusion_transformer.py:build."""
    model = diffusers.DiTTransformer2DModel(
        sample_size=SIZE,
        in_channels=1,
        num_layers=depth,
        num_attention_heads=width // HEAD_WIDTH,
        attention_head_dim=HEAD_WIDTH,
        num_embeds_ada_norm=CLASSES,
    )
    return model, compute_loss, default_collate([sample() for _ in range(ROWS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--depth", type=int, default=4)
    options = parser.parse_args()

    stagewise.init_distributed()
    torch.manual_seed(0)
    model, _, example = build(options.width, options.depth)
    model = stagewise.split(model, dist.get_world_size(), example=example, compute_loss=compute_loss)
    config = {
        "train_batch_size": 4 * ROWS,
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}},
        "pipeline": {"shuffle": True},
        "steps_per_print": 10,
    }
    engine, *_ = stagewise.initialize(model=model, training_data=[sample() for _ in range(1024)], config=config)
    for _ in range(options.steps):
        engine.train_batch()


if __name__ == "__main__":
    main()
