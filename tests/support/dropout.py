"""Compare dropout with the plain loop. That loop cannot reproduce the engine's RNG, so it is given the masks."""

import torch
import torch.nn.functional as F
from torch import nn

from support.cases import VOCAB, WIDTH, tokens
from support.plain import train_plainly
from support.training import make_engine, own_share

STEPS, PER_STEP, CLIPPING = 3, 4, 0.05


class Dropping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.drawn, self.given = inner, [], None

    def forward(self, x):
        hidden = torch.tanh(self.inner(x))
        mask = F.dropout(torch.ones_like(hidden), 0.3) if self.given is None else next(self.given).to(hidden.device)
        self.drawn.append(mask.cpu())
        return hidden * mask


def _build():
    torch.manual_seed(0)
    layers = [Dropping(nn.Embedding(VOCAB, WIDTH)), *(Dropping(nn.Linear(WIDTH, WIDTH)) for _ in range(5))]
    return layers, [tokens(index) for index in range(STEPS * PER_STEP)]


def train_with_dropout(stages, pipeline, replicas=1):
    """On a rank, return the full state dict, each layer's masks on this rank, and the last gradient norm."""
    layers, batches = _build()
    config = {"gradient_clipping": CLIPPING}
    engine = make_engine(layers, stages, F.mse_loss, pipeline, micro_batches=PER_STEP // replicas, config=config)
    data = own_share(engine, batches)
    for _ in range(STEPS):
        engine.train_batch(data)
    return engine.full_state_dict(), [layer.drawn for layer in layers], engine.get_global_grad_norm()


def train_with_masks(masks, device="cpu"):
    layers, batches = _build()
    for layer, own in zip(layers, masks, strict=True):
        layer.to(device).given = iter(own)
    batches = [(inputs.to(device), labels.to(device)) for inputs, labels in batches]
    state, _ = train_plainly(layers, F.mse_loss, batches, PER_STEP, clipping=CLIPPING)
    return {name: tensor.cpu() for name, tensor in state.items()}
