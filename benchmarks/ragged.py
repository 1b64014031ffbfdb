"""Race a chat fine-tune: rows of very unequal length, whose prompts carry no labels. Two ranks, one thread each.

Every contender takes the same rows in each step, and each peer gets the best of several micro-batch sizes. The limit is
half the time of one process that runs each row alone, with no padding. stagewise is told only the batch size, and must
end with the weights of that process, up to rounding.
"""

import argparse
import random
import statistics
import sys
import time

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from harness import on_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence

import stagewise

WIDTH, DEPTH, VOCABULARY, ROWS, MEDIAN, LONGEST = 256, 8, 8192, 16, 150, 768
TARGETS = {"x best peer": 1.20, "of limit": 0.97}
PEERS = "fsdp2 1", "fsdp2 2", "deepspeed 1", "deepspeed 2"


def make_rows(steps):
    """Lengths are log-normal, and from a fifth to four fifths of each row is its prompt."""
    draw, rows = random.Random(0), []
    for _ in range(steps * ROWS):
        length = min(max(int(MEDIAN * draw.lognormvariate(0, 0.8)), 16), LONGEST)
        ids = torch.tensor([draw.randrange(VOCABULARY) for _ in range(length)])
        labels = ids.clone()
        labels[: int(length * draw.uniform(0.2, 0.8))] = -100
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def make_model(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")) if kind == "lora" else model


def steps_of(rows, size):
    """Yield each step's micro-batches and its number of labels. Rows of similar length share a micro-batch."""
    for start in range(0, len(rows), ROWS):
        own = sorted(rows[start : start + ROWS], key=lambda row: -len(row["labels"]))
        paddings = {"input_ids": 0, "labels": -100}  # on the right, which needs no mask under causal attention
        batches = [
            {key: pad_sequence([row[key] for row in own[at : at + size]], True, paddings[key]) for key in paddings}
            for at in range(0, ROWS, size)
        ]
        yield batches, sum(int((row["labels"][1:] != -100).sum()) for row in own)


def sgd(parameters):
    """Adam would magnify rounding, and the weights are compared."""
    return torch.optim.SGD([each for each in parameters if each.requires_grad], lr=0.1, momentum=0.9)


def config_of(size):
    sizes = {"train_batch_size": ROWS, "train_micro_batch_size_per_gpu": size}
    return sizes | {"gradient_clipping": 0.0, "steps_per_print": 10**9}


def single(model, rows, size, share=slice(None), scale=1):
    optimizer, steps = sgd(model.parameters()), steps_of(rows, size)

    def step():
        batches, count = next(steps)
        for batch in batches[share]:
            (scale * model(**batch, num_items_in_batch=count).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, model.state_dict


def fsdp2(model, rows, size):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in [*(part for part in model.modules() if type(part).__name__ == "LlamaDecoderLayer"), model]:
        fully_shard(module, mesh=mesh)
    return single(model, rows, size, slice(dist.get_rank(), None, 2), 2)


def deepspeed(model, rows, size):
    import deepspeed as package

    package.init_distributed(dist_backend="gloo")
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model

    class Block(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, x):
            return self.block(x, position_embeddings=inner.model.rotary_emb(x, torch.arange(x.shape[1])[None]))

    layers = [inner.model.embed_tokens, *map(Block, inner.model.layers), inner.model.norm, inner.lm_head]
    head = VOCABULARY / (13 * WIDTH)  # in blocks

    class CutByHand(package.PipelineModule):
        def _partition_layers(self, method):
            self.parts = [0, 1 + round((DEPTH + head) / 2), len(layers)]
            self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])

    def loss_fn(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())

    module = CutByHand(layers, num_stages=2, dynamic_shape=True, loss_fn=loss_fn)
    engine, *_ = package.initialize(model=module, optimizer=sgd, config=config_of(size))
    pairs = ((batch["input_ids"], batch["labels"]) for batches, _ in steps_of(rows, size) for batch in batches)
    return lambda: engine.train_batch(pairs), None


def ours(model, rows, size):
    module = stagewise.split(model, num_stages=2, partition_method="auto")
    engine, *_ = stagewise.initialize(model=module, optimizer=sgd, training_data=rows, config=config_of(size))
    return engine.train_batch, engine.full_state_dict


def measure(kind, rounds):
    """Return each contender's step times. They take their steps in turn, so that all meet the same noise."""
    rows, makers = make_rows(rounds + 1), {"single": single, "fsdp2": fsdp2, "deepspeed": deepspeed, "stagewise": ours}
    built = {}
    for name in ("single 1", *PEERS, "stagewise 1", "stagewise auto"):
        maker, size = name.split()
        built[name] = makers[maker](make_model(kind), rows, size if size == "auto" else int(size))
    times = {name: [] for name in built}
    for _ in range(rounds + 1):
        for name, (step, _) in built.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    for name in ("stagewise 1", "stagewise auto"):
        if (weights := built[name][1]()) is not None:
            torch.testing.assert_close(weights, dict(built["single 1"][1]()), rtol=1e-3, atol=1e-5)
    return {name: seconds[1:] for name, seconds in times.items()}


def race(kind, rounds):
    times = on_ranks(2, "time", measure, kind, rounds)[0]
    # Steps differ in their tokens, so each is compared with the same step of one process.
    shares = {
        name: statistics.median(one / 2 / own for one, own in zip(times["single 1"], seconds, strict=True))
        for name, seconds in times.items()
    }
    print(f"\n{kind}", *(f"  {name:18}{share:5.2f} of limit" for name, share in shares.items()), sep="\n", flush=True)
    auto = shares["stagewise auto"]
    return {"x best peer": auto / max(shares[name] for name in PEERS), "of limit": auto}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    results = [race(kind, options.rounds) for kind in ("full", "lora")]
    means = {name: statistics.geometric_mean(result[name] for result in results) for name in TARGETS}
    print("\n" + "; ".join(f"{mean:.2f} {name} (target {TARGETS[name]:.2f})" for name, mean in means.items()))
    sys.exit(any(means[name] < target for name, target in TARGETS.items()))
