"""Name the extra to install when an optional package is missing."""

from importlib.util import find_spec


def require_extra(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ImportError(f"{package} is not installed. Install the extra: pip install 'stagewise[huggingface]'")
