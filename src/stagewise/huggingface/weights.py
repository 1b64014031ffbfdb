"""The stored weights of a pretrained model, and where they came from."""

from stagewise.huggingface.companions import Source
from stagewise.splitting.stored import StoredWeights

REPLACES_EMBEDDINGS = "_stagewise_replaces_embeddings"  # set on a PEFT model whose adapter includes embeddings


class PretrainedWeights(StoredWeights):
    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Source] = []  # the adapter's source comes before the base model's
        self.new: list[str] = []  # names of the parameters that the files lack
