"""A script in the manner of the projects built on DeepSpeed's pipeline. It runs on two stages of two shards."""

import itertools
import sys
import types
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.moe.layer import MoE
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.runtime.utils import partition_balanced, partition_uniform
from torch import nn

deepspeed.init_distributed(dist_backend="gloo")
out, topology = Path(sys.argv[-1]), PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
place = topology.get_coord(dist.get_rank())
shards = [dist.new_group(ranks) for ranks in topology.get_axis_comm_lists("model")][place.pipe]
mpu = types.SimpleNamespace(
    get_model_parallel_rank=lambda: place.model,
    get_model_parallel_world_size=lambda: 2,
    get_model_parallel_group=lambda: shards,
    get_data_parallel_rank=lambda: 0,
)
deepspeed.checkpointing.configure(mpu)
deepspeed.checkpointing.model_parallel_cuda_manual_seed(5)
tracker, seen = deepspeed.checkpointing.get_cuda_rng_tracker(), set()


class Summed(torch.autograd.Function):
    """Sums over the shards in one direction."""

    @staticmethod
    def forward(ctx, value, is_forward):
        ctx.is_forward, value = is_forward, value.clone()
        if is_forward:
            dist.all_reduce(value, group=shards)
        return value

    @staticmethod
    def backward(ctx, gradient):
        return Summed.forward(ctx, gradient, not ctx.is_forward), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        with tracker.fork():
            self.up, self.down = (nn.Parameter(torch.randn(4, 4) / 2) for _ in range(2))
        for dim, weight in enumerate((self.down, self.up)):
            weight.model_parallel, weight.partition_dim = True, dim
        self.eval()

    def inner(self, hidden, rate):
        with tracker.fork():
            return (F.dropout((hidden @ self.up).tanh(), rate, self.training) @ self.down,)

    def forward(self, hidden):
        update = deepspeed.checkpointing.checkpoint(self.inner, Summed.apply(hidden, False), rate=0.25)
        return hidden + Summed.apply(update, True)


class Model(PipelineModule):
    def __init__(self):
        self.side = {"largest": None}
        super().__init__([self.add, *(LayerSpec(Block) for _ in range(3))], topology=topology, loss_fn=self.error)

    def _partition_layers(self, method):
        self.parts = partition_balanced([0, 5, 1, 1], self._topo.get_dim("pipe"))
        self._set_bounds(*self.parts[place.pipe :][:2])

    def add(self, pair):
        seen.add(type(pair).__name__)
        return (pair[0] + pair[1]).requires_grad_()

    def error(self, output, target):
        self.side = {"largest": output.detach().max()}
        return F.mse_loss(output, target)

    def get_additional_losses(self):
        return self.side


def layer_files(folder):
    dist.barrier()
    return {path.name: dict(torch.load(path)) for path in sorted(folder.glob("layer_*"))}


with deepspeed.zero.Init(enabled=False):
    module = Model()
zero = {"stage": 1, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 5000}
config = {"train_batch_size": 6, "gradient_accumulation_steps": 3, "gradient_clipping": 0, "zero_optimization": zero}
config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
adam = DeepSpeedCPUAdam(module.parameters(), lr=0.02, eps=1e-2, weight_decay=0.1)
engine, optimizer, *_ = deepspeed.initialize(model=module, optimizer=adam, config=config)
result = {"initial": [each.detach().clone() for each in module.parameters()], "steps": []}

if dist.get_rank() == 0:  # a converter
    (out / "start").mkdir()
    for index, shard in itertools.product((1, 2, 3), (0, 1)):
        state = {
            name: torch.arange(16.0).view(4, 4).add(index + 9 * shard + len(name)).sin() for name in ("up", "down")
        }
        torch.save(state, out / "start" / f"layer_{index:02}-model_{shard:02}-model_states.pt")
    stub = {
        "module": None,
        "optimizer": None,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "global_steps": 1,
        "skipped_steps": 1,
    }
    torch.save(stub, out / "start" / "mp_rank_00_model_states.pt")
dist.barrier()
engine.load_checkpoint(out, "start", load_module_only=True)

values = torch.randn(9, 3, 2, 4, generator=torch.Generator().manual_seed(0))
data = iter([([first, second], target) for first, second, target in values])
for _ in range(3):
    loss, side = engine.train_batch(data), engine.get_additional_losses()
    result["steps"].append(
        [loss.item(), side["largest"].item(), optimizer.cur_scale, bool(optimizer.overflow), engine.was_step_applied()]
    )
engine.save_checkpoint(out, "trained")
result["files"] = layer_files(out / "trained")
result["facts"] = repr(
    [list(map(int, module.parts)), partition_uniform(7, 3), seen, optimizer.optimizer is adam, isinstance(module, MoE)]
)
torch.save(result, out / f"{dist.get_rank()}.pt")
