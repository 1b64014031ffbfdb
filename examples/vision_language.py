"""Train a small LLaVA to name the colours in a picture. The vision tower and the language model share the pipeline.

stagewise run --ranks 2 examples/vision_language.py --out runs/llava

For a pretrained model, replace `split` by `stagewise.from_pretrained(name, stages, auto_class=..., example=...)`,
and make the micro-batches with its processor.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils.data import default_collate

import stagewise

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "yellow": (1, 1, -1)}
WORDS = ["<pad>", "<image>", "<end>", "describe", "above", *COLOURS]
SIZE, PATCH, ROWS = 16, 8, 4
PATCHES = (SIZE // PATCH) ** 2


def sample() -> dict[str, Tensor]:
    """Return a noisy picture of one colour above another, with a prompt and its answer."""
    top, bottom = (list(COLOURS)[index] for index in torch.randint(len(COLOURS), (2,)))
    halves = torch.tensor([COLOURS[top], COLOURS[bottom]]).T.repeat_interleave(SIZE // 2, dim=1)
    prompt, answer = ["<image>"] * PATCHES + ["describe"], [top, "above", bottom, "<end>"]
    ids = torch.tensor([WORDS.index(word) for word in prompt + answer])
    labels = ids.masked_fill(torch.arange(len(ids)) < len(prompt), -100)  # only the answer is learned
    return {"pixel_values": halves[:, :, None] + 0.3 * torch.randn(3, SIZE, SIZE), "input_ids": ids, "labels": labels}


def build(width: int = 64, depth: int = 2) -> dict:
    """`stagewise plan` and `stagewise verify` take this function too, as examples/vision_language.py:build."""
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=SIZE, patch_size=PATCH, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=len(WORDS), **sizes),
        image_token_index=WORDS.index("<image>"),
        image_seq_length=PATCHES,
        vision_feature_layer=-1,
    )
    return {
        "model": transformers.LlavaForConditionalGeneration(config),
        "compute_loss": lambda model, batch: model(**batch).loss,
        "example": default_collate([sample() for _ in range(ROWS)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=2, help="blocks in each of the two towers")
    parser.add_argument("--out", help="a folder for the result, which Transformers can load")
    options = parser.parse_args()

    stagewise.init_distributed()
    torch.manual_seed(0)
    model = stagewise.split(num_stages=dist.get_world_size(), **build(options.width, options.depth))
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
    if options.out:
        engine.save_pretrained(options.out)


if __name__ == "__main__":
    main()
