"""Find the files of a data set's train split, in a folder or on the hub."""

import functools
import glob
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewise.cli.finetune.files import ARROW_SUFFIXES, JSON_SUFFIXES, RECORD, TABLE_SUFFIXES, suffix_of
from stagewise.errors import ConfigError
from stagewise.utils.text import listed

_RECORD_SUFFIXES = *JSON_SUFFIXES, *TABLE_SUFFIXES, *ARROW_SUFFIXES
_SUFFIXES = *_RECORD_SUFFIXES, ".txt"
_CARD, _STATE = "README.md", "state.json"
_NOT_DATA = re.compile(r"(dataset_(infos?|dict)|state|config)\.json|(readme|licen[cs]e|requirements)\.txt")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_OTHER_SPLIT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])")


def files_of(source: Path) -> list[Path]:
    """Return the data files in reading order. A local path takes precedence over a hub name."""
    if source.is_dir():
        return _train_files(source, source, lambda patterns: None)
    # A mistyped path must not be taken for someone's data set.
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.as_posix()) and suffix_of(source) not in _SUFFIXES
    return _download(source) if is_name and not source.parent.exists() else [source]


@functools.cache  # the data is read more than once, and must not change in between
def _download(name: Path) -> list[Path]:
    import huggingface_hub

    def fetch(patterns: list[str], revision: str | None = None) -> Path:
        try:
            options: dict[str, Any] = {"repo_type": "dataset", "revision": revision, "allow_patterns": patterns}
            return Path(huggingface_hub.snapshot_download(name.as_posix(), **options))
        except Exception as error:  # the HTTP client's errors and the hub's share no base class
            raise ConfigError(f"'{name}' is no file or folder, and cannot be fetched from the hub: {error}") from None

    folder = fetch([_CARD])
    return _train_files(name, folder, lambda patterns: fetch(patterns, folder.name))


def _train_files(source: Path, folder: Path, fetch: Callable[[list[str]], object]) -> list[Path]:
    if patterns := _declared(source, folder / _CARD):
        fetch([pattern.replace("**/", "*") for pattern in patterns])
        declared = {Path(name) for each in patterns for name in glob.glob(each, root_dir=folder, recursive=True)}
        names = [name for name in _data_files(folder) if name in declared]
    else:
        fetch(["*train*", "*Train*", "*TRAIN*"])
        if not (names := [name for name in _data_files(folder) if _split_of(name) == "train"]):
            fetch([f"*{suffix}*" for suffix in _SUFFIXES])
            names = [name for name in _data_files(folder) if _split_of(name) is None]
    names = [name for name in names if suffix_of(name) in _RECORD_SUFFIXES] or names
    if not names:
        found = listed(map(str, _data_files(folder))) or f"no {', '.join(_SUFFIXES)} file"
        raise ConfigError(f"'{source}' has no train split. It holds {found}. Name the file to train on.")
    return [folder / name for name in names]


def _split_of(name: Path) -> str | None:
    """Infer the split from the file's name, or else from the nearest folder's."""
    for part in map(str.lower, reversed(name.parts)):
        if _OTHER_SPLIT.search(part):
            return "other"
        if _TRAIN.search(part):
            return "train"
    return None


def _data_files(folder: Path) -> list[Path]:
    # A run's own output may be in the folder.
    outputs = {Path(name).parent for name in glob.glob(f"*/**/{RECORD}", root_dir=folder, recursive=True)}
    names = map(Path, sorted(glob.glob("**/*.*", root_dir=folder, recursive=True)))
    return [
        name
        for name in names
        if suffix_of(name) in _SUFFIXES
        and not (_NOT_DATA.fullmatch(name.name.lower()) or outputs.intersection(name.parents))
        and not (folder / name).is_dir()
        and _is_current(folder / name)
    ]


def _is_current(path: Path) -> bool:
    """`save_to_disk` lists its shards. The folder may also hold older ones, and the caches of `map`."""
    if path.suffix != ".arrow" or not (state := path.with_name(_STATE)).exists():
        return True
    try:
        shards = [shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{state} does not list the data set's files ({error!r}). Save it again.") from None
    if missing := [shard for shard in shards if not path.with_name(shard).exists()]:
        raise ConfigError(f"{path.parent} lacks {listed(missing)}. Copy or save the data set again.")
    return path.name in shards


def _declared(source: Path, card: Path) -> list[str]:
    """Return the file patterns that a dataset card gives for the train split of its default subset."""
    if not card.exists():
        return []
    import huggingface_hub

    try:
        configs = (huggingface_hub.metadata_load(card) or {}).get("configs") or [{}]
        subsets = {str(config.get("config_name", "default")): config for config in configs}
        chosen = [config for name, config in subsets.items() if config.get("default") or name == "default"] or configs
        files, within = chosen[0].get("data_files", []), Path(chosen[0].get("data_dir", ""))
        splits: dict[str, list[str]] = {}
        for entry in _as_list(files or ["**/*train*", "**/train/**"] * bool(within.parts)):
            split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            splits.setdefault(split, []).extend((within / path).as_posix() for path in _as_list(paths))
    except Exception as error:  # invalid YAML, or YAML of an unexpected structure
        raise ConfigError(f"The header of {card} cannot be read ({error!r}). Name the file to train on.") from None
    if len(chosen) > 1:
        raise ConfigError(f"'{source}' has the subsets {listed(subsets)}. Download one, and name its folder or file.")
    if splits and "train" not in splits:
        raise ConfigError(f"'{source}' has no train split, only {listed(splits)}. Download one, and name its file.")
    return splits.get("train", [])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
