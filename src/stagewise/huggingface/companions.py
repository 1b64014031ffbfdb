"""The files that accompany a model's weights: its code, generation config, tokenizer and processor."""

import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import cached_file

_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_PROCESSOR = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_GENERATION = "custom_generate/generate.py", "custom_generate/requirements.txt"


class Source(NamedTuple):
    """Where a model or an adapter was loaded from."""

    name: str
    where: dict[str, Any]  # download options, such as the revision

    def find(self, file: str) -> Path | None:
        try:
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.where)
        except (OSError, ValueError):  # the directory was deleted, or the file was never downloaded
            return None
        return Path(found) if found else None


def sources_of(model: Any) -> list[Source]:
    """Return the source of a model loaded by Transformers. Its hub options are unknown, so only the cache is used."""
    where = {"local_files_only": True, "revision": getattr(model.config, "_commit_hash", None)}
    return [Source(os.fspath(model.name_or_path), where)] if model.name_or_path else []


def write_configs(model: Any, staging: Path) -> None:
    if model.is_remote_code():
        custom_object_save(model, staging, config=model.config)
    model.config.save_pretrained(staging)
    if getattr(model, "generation_config", None) is None or not model.can_generate():
        return
    try:
        model.generation_config.save_pretrained(staging)
    except ValueError:  # settings that Transformers loads but will not save, such as a temperature without sampling
        model.generation_config.to_json_file(staging / "generation_config.json", use_diff=True)


def copy_companions(sources: Sequence[Source], staging: Path, trusts_code: bool) -> None:
    """Copy each file from the first source that has it. A tokenizer or processor that the script saved is kept."""

    def source_of(*files: str) -> Source | None:
        if any((staging.parent / file).exists() for file in files):
            return None
        return next((source for source in sources if any(map(source.find, files))), None)

    if source := source_of(*_TOKENIZER):
        # Load and save it instead of copying, since files in an old format would override a tokenizer that the script
        # saves there later.
        try:
            load = transformers.AutoTokenizer.from_pretrained
            load(source.name, trust_remote_code=trusts_code, **source.where).save_pretrained(staging)
        except Exception as error:  # still save the weights
            warnings.warn(f"The tokenizer of {source.name!r} is not saved with the model: {error}", stacklevel=2)
    for files, extras in ((_PROCESSOR, ("chat_template.json",)), (_GENERATION, ())):
        if source := source_of(*files):
            for file in (*files, *extras):
                if found := source.find(file):
                    (staging / file).parent.mkdir(exist_ok=True)
                    shutil.copyfile(found, staging / file)
    # Copy the code that those files may refer to. The model's own code is already there.
    for source in sources if trusts_code else ():
        for found in config.parent.glob("*.py") if (config := source.find("config.json")) else ():
            if not (staging / found.name).exists() and not (staging.parent / found.name).exists():
                shutil.copyfile(found, staging / found.name)
