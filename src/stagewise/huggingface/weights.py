"""The stored weights of a pretrained model, and where they came from."""

from collections.abc import Callable

from torch import Tensor

from stagewise.huggingface.companions import Source
from stagewise.splitting.stored import StoredWeights

REPLACES_EMBEDDINGS = "_stagewise_replaces_embeddings"  # set on a PEFT model whose adapter includes embeddings


class PretrainedWeights(StoredWeights):
    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Source] = []  # the adapter's source comes before the base model's
        self.new: list[str] = []  # names of the parameters that the files lack
        # For each quantized weight whose files are not: a function that returns its values, as outputs × inputs.
        self.unquantized: dict[Tensor, Callable[[], Tensor]] = {}
