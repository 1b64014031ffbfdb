"""Convert a record's fields to a prompt, text or chat, independently of the file format."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.cli.finetune.json_files import decoded, looks_like_json
from stagewise.cli.finetune.messages import fields_of, list_of, messages_of, text_of
from stagewise.utils.text import listed

# The first that fits is used. Another order would change the tokens of runs that are yet to be resumed.
_FORMATS = ("messages",), ("prompt", "completion"), ("text",), ("conversations",), ("instruction", "output")
_MEDIA = "image", "video", "audio"
COLUMNS = {"input", "system", "history", "tools", "functions"}.union(*_FORMATS, *((m, f"{m}s") for m in _MEDIA))
NEEDED = "'text', or 'prompt' and 'completion', or 'messages', or 'conversations', or 'instruction' and 'output'"


class Record(NamedTuple):
    line: int
    text: str = ""  # to learn
    prompt: str = ""  # comes before the text, and is not learned
    messages: list[dict[str, Any]] | None = None
    tools: Any = None  # for the chat template
    first_learned: int = 0  # of the messages
    is_example: bool = False  # an example is truncated, whereas a document continues in the next row
    file: Path | None = None  # the source file, if the data is a folder or a hub name


def format_of(names: Collection[str]) -> tuple[str, ...]:
    """Return the required fields of the first format that these names match, or an empty tuple."""
    return next((needed for needed in _FORMATS if all(name in names for name in needed)), ())


def record_of(line: int, value: Any) -> Record:
    """Build a record from a decoded value. Raises ValueError if the value is invalid."""
    fields = fields_of(value, "each record")
    if fields.get("text") == "" and format_of(fields.keys() - {"text"}):
        del fields["text"]
    match format_of(fields):
        case ("text",):
            return Record(line, text_of(fields["text"], "text"))
        case (key,):
            return _chat(line, fields, [], messages_of(fields[key], key), key)
        case ("prompt", _):
            prompt, completion = fields["prompt"], fields["completion"]
            if _is_chat(prompt) and _is_chat(completion):
                before, after = messages_of(prompt, "prompt"), messages_of(completion, "completion")
                return _chat(line, fields, before, after, "completion")
            return Record(line, text_of(completion, "completion"), text_of(prompt, "prompt"), is_example=True)
        case ("instruction", _):
            return Record(line, text_of(fields["output"], "output"), _alpaca_prompt(fields), is_example=True)
    problem = f"it needs {NEEDED}, but has {listed(fields, 8) or 'nothing'}"
    if nulls := [key for key, item in value.items() if item is None and key.lower() in COLUMNS]:
        problem += f", and null for {listed(nulls)}"
    for key, item in fields.items():
        if isinstance(item, list) and item and isinstance(item[0], dict) and format_of([*map(str.lower, item[0])]):
            problem += f". Save the array under {key!r} as a file of its own"
    raise ValueError(problem)


def _is_chat(value: Any) -> bool:
    if isinstance(value, str):  # in a table's cell
        return looks_like_json(value) and value.startswith("[") and '"role"' in value
    return isinstance(value, list)


def _chat(line: int, fields: dict[str, Any], given: list[Any], learned: list[Any], key: str) -> Record:
    if all(message["role"] != "assistant" for message in learned):
        raise ValueError(f"{key!r} has no message with the role 'assistant', so there is nothing to learn")
    messages = given + learned
    for kind in _MEDIA:
        if (fields.get(kind) or fields.get(f"{kind}s")) and any(f"<{kind}>" in each["content"] for each in messages):
            raise ValueError(f"this chat refers to its {kind}, but only text can be learned. Remove the record")
    system = fields.get("system")
    if system and isinstance(system, str | list) and all(message["role"] != "system" for message in messages):
        messages = messages_of([{"role": "system", "content": system}], "system") + messages
    tools = decoded(fields.get("tools") or None, "tools")
    if not tools and fields.get("functions"):
        tools = [{"type": "function", "function": each} for each in list_of(fields["functions"], "functions")]
    first_learned = len(messages) - len(learned) if given else 0
    return Record(line, messages=messages, tools=tools or None, first_learned=first_learned, is_example=True)


def _alpaca_prompt(fields: dict[str, Any]) -> str:
    system, instruction, given = (text_of(fields.get(key, ""), key) for key in ("system", "instruction", "input"))
    sections = [system] if system else []
    for turn in list_of(fields.get("history") or [], "history"):
        if not (isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn)):
            raise ValueError("'history' must be a list of pairs of an instruction and its output")
        sections += [f"### Instruction:\n{turn[0]}", f"### Response:\n{turn[1]}"]
    sections += [f"### Instruction:\n{instruction}", *([f"### Input:\n{given}"] if given else []), "### Response:\n"]
    return "\n\n".join(sections)
