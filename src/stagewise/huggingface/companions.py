"""The files that belong with a model's weights: its code, generation settings, tokenizer and processor."""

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
    where: dict[str, Any]  # such as the revision

    def find(self, file: str) -> Path | None:
        try:
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.where)
        except (OSError, ValueError):  # a folder that is gone, or a file that was never downloaded
            return None
        return Path(found) if found else None


def sources_of(model: Any) -> list[Source]:
    """Of a model that Transformers loaded. How it reached the hub is unknown, so only the cache is asked."""
    where = {"local_files_only": True, "revision": getattr(model.config, "_commit_hash", None)}
    return [Source(os.fspath(model.name_or_path), where)] if model.name_or_path else []


def write_configs(model: Any, draft: Path) -> None:
    if model.is_remote_code():
        custom_object_save(model, draft, config=model.config)
    model.config.save_pretrained(draft)
    try:
        model.generation_config.save_pretrained(draft)
    except ValueError:  # settings that Transformers loads but will not save, such as a temperature without sampling
        model.generation_config.to_json_file(draft / "generation_config.json", use_diff=True)


def copy_companions(sources: Sequence[Source], draft: Path, trusts_code: bool) -> None:
    """From the first source that has them. A tokenizer or a processor that the script has saved there is kept."""

    def source_of(*files: str) -> Source | None:
        if any((draft.parent / file).exists() for file in files):
            return None
        return next((source for source in sources if any(map(source.find, files))), None)

    if source := source_of(*_TOKENIZER):
        # Not file by file: those of an old format would override a tokenizer that the script saves there later.
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.name, trust_remote_code=trusts_code, **source.where
            )
            tokenizer.save_pretrained(draft)
        except Exception as error:  # the weights matter more
            warnings.warn(f"The tokenizer of {source.name!r} is not saved with the model: {error}", stacklevel=2)
    for files, extras in ((_PROCESSOR, ("chat_template.json",)), (_GENERATION, ())):
        if source := source_of(*files):
            for file in (*files, *extras):
                if found := source.find(file):
                    (draft / file).parent.mkdir(exist_ok=True)
                    shutil.copyfile(found, draft / file)
    # The code that those files may name. The model's own is there already.
    for source in sources if trusts_code else ():
        for found in config.parent.glob("*.py") if (config := source.find("config.json")) else ():
            if not (draft / found.name).exists() and not (draft.parent / found.name).exists():
                shutil.copyfile(found, draft / found.name)
