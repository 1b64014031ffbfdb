"""Convert OpenAI and ShareGPT chats to the format that chat templates take."""

import unicodedata
import warnings
from typing import Any

from stagewise.cli.finetune.json_files import decoded
from stagewise.utils.text import listed

_SPEAKERS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("function", "function_response", "observation"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in (role, *names)}
_WEIGHTS = "weight", "train", "training", "loss"
_TEXT_PARTS = "text", "input_text", "output_text"


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """Return an object's fields, with lower-case keys and without nulls."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object in braces, but is a {type(value).__name__}")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(key.strip().lower(), item) is not item:
            raise ValueError(f"the key {key.strip().lower()!r} is given twice")
    return fields


def text_of(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text in quotes, but is a {type(value).__name__}")
    return value


def list_of(value: Any, key: str) -> list[Any]:
    if not isinstance(value := decoded(value, key), list):
        raise ValueError(f"{key!r} must be a list, but is a {type(value).__name__}")
    return value


def messages_of(value: Any, key: str) -> list[dict[str, Any]]:
    return [_message(fields_of(each, "each message")) for each in list_of(value, key)]


def _message(message: dict[str, Any]) -> dict[str, Any]:
    is_sharegpt = "role" not in message and message.keys() >= {"from", "value"}
    if is_sharegpt:
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        found = listed(message) or "nothing"
        raise ValueError(f"a message needs 'role' and 'content', or 'from' and 'value', but one has {found}")
    speaker = unicodedata.normalize("NFKC", text_of(message["role"], "role")).strip().rstrip(".:").lower()
    if speaker not in _ROLES:
        if is_sharegpt:
            raise ValueError(f"a message is from {speaker!r}. Name it 'human', 'gpt', 'system' or 'observation'")
        # Some templates have roles of their own.
        warnings.warn(f"Messages of the role {speaker!r} are not learned. Only 'assistant' is.", stacklevel=1)
    message["role"], message["content"] = _ROLES.get(speaker, speaker), _content(message.get("content", ""))

    if speaker == "function_call":
        message["function_call"], message["content"] = message["content"], ""
    if calls := decoded(message.pop("function_call", None) or None, "function_call"):
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := message.pop("tool_calls", None):
        calls = decoded(calls, "tool_calls") if isinstance(calls, str) and calls.startswith("[") else calls
        message["tool_calls"] = [_call(call) for call in calls] if isinstance(calls, list) else calls

    weights = {key: message.pop(key) for key in _WEIGHTS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise ValueError(f"a message's {key!r} is {weight!r}, but must be 0 or 1, or false or true")
    return message if all(weights.values()) else message | {"weight": 0}


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return text_of(value, "content")
    return "".join(map(_part, value))


def _part(value: Any) -> str:
    part = {"text": value} if isinstance(value, str) else fields_of(value, "each part of 'content'")
    if (kind := part.get("type", "text" if "text" in part else " ".join(part))) not in _TEXT_PARTS:
        raise ValueError(f"a message has a part of the type {kind!r}, but only text can be learned. Remove that part")
    if any(part.get(key, 1) != 1 for key in _WEIGHTS):
        raise ValueError("a part of a message has a weight, but only a whole message can have one")
    return text_of(part.get("text", part.get("content", part.get("value"))), "text")


def _call(call: Any) -> Any:
    """Templates encode the arguments as JSON, so they must not be JSON already."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _call(call["function"])}
    if isinstance(call, dict) and isinstance(text := call.get("arguments"), str):
        if not isinstance(arguments := decoded(text.strip() or "{}", "arguments"), dict):
            raise ValueError(f"a tool call's 'arguments' must hold an object, but hold a {type(arguments).__name__}")
        return call | {"arguments": arguments}
    return call
