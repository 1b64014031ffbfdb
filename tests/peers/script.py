"""A DeepSpeed pipeline script that knows nothing of stagewise. It runs each job of a JSON file in turn."""

import argparse
import json
import os
from pathlib import Path

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import RepeatingLoader
from torch import nn


def alexnet():
    def convolution(*arguments, pool=False):
        return [nn.Conv2d(*arguments), nn.ReLU(inplace=True), *[nn.MaxPool2d(2)] * pool]

    layers = [*convolution(3, 64, 11, 4, 5, pool=True), *convolution(64, 192, 5, 1, 2, pool=True)]
    layers += [*convolution(192, 384, 3, 1, 1), *convolution(384, 256, 3, 1, 1), *convolution(256, 256, 3, 1, 1)]
    layers += [nn.MaxPool2d(2), lambda x: x.flatten(1), nn.Linear(256, 10)]
    if folder := os.environ.get("STAGEWISE_CIFAR10"):
        data = bytearray(Path(folder, "data_batch_1.bin").read_bytes()[: 256 * 3073])
        rows = torch.frombuffer(data, dtype=torch.uint8).view(-1, 3073)
    else:
        rows = torch.randint(10, (256, 3073))
    data = [(row[1:].view(3, 32, 32) / 127.5 - 1, int(row[0])) for row in rows]
    return {"layers": layers, "loss_fn": nn.CrossEntropyLoss(), "partition_method": "parameters"}, data


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return x + deepspeed.checkpointing.non_reentrant_checkpoint(self.mlp, x)


def gpt():
    def table(**options):
        return TiedLayerSpec("embed", nn.Embedding, 23, 16, **options)

    layers = [table(), *(LayerSpec(Block) for _ in range(4)), LayerSpec(nn.LayerNorm, 16)]
    layers.append(table(forward_fn=lambda module, x: F.linear(x, module.weight) / 4))
    data = [(row[:-1], row[1:]) for row in torch.randint(23, (256, 9))]
    arguments = {"layers": layers, "seed_layers": True, "partition_method": "uniform"}
    return arguments | {"loss_fn": lambda logits, labels: F.cross_entropy(logits.float().mT, labels)}, data


def two_groups(parameters):
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]


def run(job, args):
    torch.manual_seed(0)
    arguments, data = {"alexnet": alexnet, "gpt": gpt}[job["model"]]()
    model = PipelineModule(num_stages=job["stages"], **arguments)
    parameters = two_groups(model.parameters()) if job.get("groups") else list(model.parameters())
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0} | job["config"]
    engine, *_ = deepspeed.initialize(args, model, model_parameters=parameters, training_data=data, config=config)
    result = {"losses": [], "lrs": []}
    if "load" in job:
        result["epoch"] = engine.load_checkpoint(job["load"], **job.get("options", {}))[1].get("epoch")
    if "skip" in job:
        engine.set_dataiterator(RepeatingLoader(torch.utils.data.DataLoader(data[16 * job["skip"] :], 4)))
    for _ in range(job["steps"]):
        result["losses"].append(engine.train_batch().item())
        result["lrs"].append(engine.get_lr())
        if engine.global_steps == job.get("save_at"):
            engine.save_checkpoint(job["save"], client_state={"epoch": 7})
    result["weights"] = {name: value.detach().float() for name, value in model.named_parameters()}
    torch.save(result | {"steps": engine.global_steps}, Path(args.out, f"{job['name']}.{engine.global_rank}.pt"))


if __name__ == "__main__":
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, required=True)
    parser.add_argument("jobs")
    parser.add_argument("out")
    args = parser.parse_args()
    deepspeed.init_distributed(dist_backend="gloo")
    for job in json.loads(Path(args.jobs).read_text()):
        run(job, args)
