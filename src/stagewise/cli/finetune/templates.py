"""Render a tokenizer's chat template with a fixed date, and find the model's stop tokens."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

Message = dict[str, Any]


class Template:
    """A chat template and its stop tokens.

    Args:
        tokenizer: The tokenizer, which may have a chat template.
        stop_ids: The generation config's `eos_token_id`.
        date: The current time as seen by the template, so that a resumed run has the same tokens.
    """

    def __init__(self, tokenizer: Any, stop_ids: int | Sequence[int] | None, date: datetime) -> None:
        self.tokenizer, self._date = tokenizer, date
        added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        # A config that was never filled in names an ordinary token.
        named = [each for each in ([stop_ids] if isinstance(stop_ids, int) else stop_ids or []) if each in added]
        own = tokenizer.eos_token_id
        self.stop_ids: list[int] = sorted(named, key=lambda each: each != own) or [own] * (own is not None)
        # The first is appended to a text that has none.
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(self.stop_ids)
        self.any_stop = _any_of(self.stops)
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self.any_special = _any_of([*self.stops, *special])

    def render(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str:
        render = functools.partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            chat_template=_dated(self.tokenizer.get_chat_template(tools=tools), self._date),
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )
        try:
            return str(render(messages))
        except TypeError:  # DeepSeek's template concatenates a call's arguments to a string
            return str(render([_with_encoded_arguments(message) for message in messages]))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@functools.lru_cache
def _dated(source: str, date: datetime) -> str:
    """Transformers passes no function to a template, so a macro takes the place of its `strftime_now`."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall("%[-_0^]?[A-Za-z]", source)))
    filled = "".join(f" | replace('{code}', {json.dumps(date.strftime(code), ensure_ascii=False)})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + source


def _with_encoded_arguments(message: Message) -> Message:
    def encoded(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if isinstance(call.get("arguments"), dict | list):
            return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        return call | {"function": encoded(call["function"])} if "function" in call else call

    calls = message.get("tool_calls")
    return message | {"tool_calls": [encoded(call) for call in calls]} if isinstance(calls, list) else message
