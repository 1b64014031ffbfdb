"""Name the extra to install when an optional package is missing."""

from importlib.util import find_spec

_EXTRAS = {"bitsandbytes": "quantization", "accelerate": "quantization", "tensorboard": "tensorboard", "wandb": "wandb"}


def require_extra(*packages: str, extra: str | None = None) -> None:
    for package in packages:
        if find_spec(package) is None:
            extra = extra or _EXTRAS.get(package, "huggingface")
            raise ImportError(f"{package} is not installed. Install the extra: pip install 'stagewise[{extra}]'")
