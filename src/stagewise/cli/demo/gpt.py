"""A small GPT over bytes, as a list of layers."""

from torch import Tensor, nn
from torch.nn import functional

from stagewise.model.specs import LayerSpec

CONTEXT, WIDTH, HEADS, VOCABULARY = 64, 64, 4, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.05)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class EmbeddingAndBlock(nn.Module):
    """The first layer. Reentrant checkpointing skips it, because its input (token ids) requires no gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = Block()
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.block(self.tokens(ids) + self.positions.weight[: ids.shape[1]])


class Head(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


FIRST_STAGE = (LayerSpec(EmbeddingAndBlock), LayerSpec(Block))
SECOND_STAGE = (LayerSpec(Block), LayerSpec(Head))


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
