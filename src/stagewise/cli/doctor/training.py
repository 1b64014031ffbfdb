"""Train a tiny model in a pipeline and in a plain loop, which uses nothing of stagewise."""

import contextlib
import copy
import io
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

import stagewise

# In float64, devices agree with the CPU to about 1e-15 whatever their TF32 setting, and a lost gradient shows.
TOLERANCE = 1e-10
_DTYPE = torch.float64
_ROWS, _WIDTH = 32, 64  # too large to be inlined in a message header
_STEPS, _LR = 2, 0.1


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(_WIDTH, _WIDTH, dtype=_DTYPE)

    def forward(self, inputs: Tensor) -> Tensor:
        # The residual keeps the first stage's gradients far above the tolerance, however many stages follow.
        return inputs + 0.1 * self.linear(inputs).tanh()


class Comparison:
    """A pipeline with one stage on each rank, and a copy of its model on the CPU.

    The schedules of one placement share it, since each new pipeline would create its NCCL communicators anew.
    """

    def __init__(self, placement: str) -> None:
        stages = dist.get_world_size()
        torch.manual_seed(0)
        layers = [_Block() for _ in range(2 * stages)]
        self._plain = nn.Sequential(*copy.deepcopy(layers))
        self._batches = [tuple(torch.randn(2, _ROWS, _WIDTH, dtype=_DTYPE)) for _ in range(2 * stages + 1)]
        self._module = stagewise.PipelineModule(layers, num_stages=stages, loss_fn=nn.MSELoss(), placement=placement)
        self._engine: stagewise.PipelineEngine | None = None

    def train(self, schedule: str) -> float | None:
        """Train with the schedule, and return on rank 0 the largest difference in any loss or weight."""
        config = {
            "train_micro_batch_size_per_gpu": _ROWS,
            "gradient_accumulation_steps": len(self._batches),
            "gradient_clipping": 0,
            "optimizer": {"type": "SGD", "params": {"lr": _LR}},
            "pipeline": {"schedule": schedule, "activation_checkpoint_interval": 1, "use_reentrant": False},
        }
        with contextlib.redirect_stdout(io.StringIO()):  # the summary
            engine, *_ = stagewise.initialize(model=self._module, config=config)
        self._engine = engine
        losses = [float(engine.train_batch(iter(self._batches))) for _ in range(_STEPS)]
        weights = engine.full_state_dict()
        if weights is None:
            return None
        differences = [torch.tensor(loss - _plain_step(self._plain, self._batches), dtype=_DTYPE) for loss in losses]
        differences += [weights[name] - weight for name, weight in self._plain.state_dict().items()]
        return float(torch.stack([each.abs().max() for each in differences]).max())  # Python's max can drop a NaN

    def close(self) -> None:
        if self._engine is not None:
            self._engine.destroy()


def _plain_step(model: nn.Module, batches: Sequence[tuple[Tensor, ...]]) -> float:
    model.zero_grad()
    loss = torch.stack([nn.functional.mse_loss(model(inputs), labels) for inputs, labels in batches]).mean()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(_LR * parameter.grad)
    return loss.item()
