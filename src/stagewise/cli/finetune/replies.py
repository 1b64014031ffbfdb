"""Find the replies in a chat as its template writes it.

Rendering the chat up to each reply would take quadratic time, and misleads where a template rewrites earlier turns,
as to drop their reasoning. So the whole chat is rendered twice more. First the other messages are put between
markers, which split the text into sections. Then a placeholder replaces one reply in each section, and shows what the
template writes before and after it.
"""

import contextlib
import functools
import itertools
import re
from typing import Any, NamedTuple

from stagewise.cli.finetune.formats import Record
from stagewise.cli.finetune.templates import Message, Template

_KEY = "81357924"  # markers have only characters that no filter changes
_BORDER = re.compile(rf"{_KEY}~(\d+)~")
_PLACEHOLDER = re.compile(rf"{_KEY}@(\d+)@(\d*)@")  # a reply's number, and that of one of its tool calls
_REASONING = "reasoning_content", "thinking", "reasoning"
_QUESTION: Message = {"role": "user", "content": _KEY}


class DroppedCalls(Exception):
    """The template does not write the tool calls of a reply that is to be learned."""


class Reply(NamedTuple):
    start: int
    end: int
    lacks_stop: bool


class Chat:
    def __init__(self, record: Record, template: Template) -> None:
        given = record.messages or []
        self._messages = [{key: value for key, value in each.items() if key != "weight"} for each in given]
        self._learned = {
            number
            for number, message in enumerate(given)
            if message["role"] == "assistant" and number >= max(record.first_learned, 1) and message.get("weight") != 0
        }
        self._template, self._render = template, functools.partial(template.render, tools=record.tools)
        self._opening = [*(each for each in self._messages[:1] if each["role"] == "system"), _QUESTION]
        self.dropped_roles: set[str] = set()  # of the other messages that the template does not write

    def marked(self) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, with a stop token after each learned reply, and the ranges of those replies."""
        text = self._render(self._messages)
        replies = None
        with contextlib.suppress(Exception):
            replies = self._find(text, [_bordered(each, number) for number, each in enumerate(self._messages)])
        if replies is None:  # the template reads the other messages, so the chat is one section
            replies = self._find(text, self._messages)
        parts, spans, done, added = [], [], 0, 0
        for start, end, lacks_stop in sorted(replies):
            stop = "".join(self._template.stops[:1]) if lacks_stop else ""
            parts += [text[done:end], stop]
            spans.append((start + added, end + added + len(stop)))
            done, added = end, added + len(stop)
        return "".join([*parts, text[done:]]), spans

    def _find(self, text: str, messages: list[Message]) -> list[Reply]:
        parts = _BORDER.split(self._render(messages))
        sections, written = parts[::2], set(map(int, parts[1::2]))
        if "".join(sections) != text:
            raise LookupError("it gives another text each time")
        offsets = [0, *itertools.accumulate(map(len, sections))]
        rounds: dict[int, list[int]] = {}
        place = 0
        for number, message in enumerate(messages):
            if number in written:
                place = 0
            elif number in self._learned:
                rounds.setdefault(place, []).append(number)
                place += 1
            elif _BORDER.search(message["content"]):
                self.dropped_roles.add(message["role"])
        replies = []
        for numbers in rounds.values():
            trial = list(messages)
            for number in numbers:
                trial[number] = _placeholder(messages[number], number)
            others = _BORDER.split(self._render(trial))[::2]
            firsts = {int(found[1]): at for at, other in enumerate(others) if (found := _PLACEHOLDER.search(other))}
            for number in numbers:
                after_question = self._after_question(trial[number])
                if (at := firsts.get(number)) is None or len(others) != len(sections):
                    _require_calls(trial[number], after_question)
                    raise LookupError(f"it leaves message {number + 1} out")
                _require_calls(trial[number], after_question, others[at])
                start, end, lacks_stop = self._locate(number, sections[at], others[at], after_question)
                replies.append(Reply(offsets[at] + start, offsets[at] + end, lacks_stop))
        return replies

    def _after_question(self, reply: Message) -> str:
        """Render the reply as the last message of a short chat, so that no other header follows it."""
        if reply.get("tool_calls"):
            return self._render([*self._opening, reply])
        return self._plain_reply.replace(_marker(0), reply["content"])

    @functools.cached_property
    def _plain_reply(self) -> str:
        return self._render([*self._opening, {"role": "assistant", "content": _marker(0)}])

    def _locate(self, number: int, section: str, other: str, after_question: str) -> Reply:
        """Locate a reply in `section`. `other` is the same section with the placeholder."""
        template, marker = self._template, next(_PLACEHOLDER.finditer(other))[0]
        prefix, _, suffix = other.partition(marker)
        start = self._start(number, section, common_length(section, prefix))
        suffix, closing = _PLACEHOLDER.sub("", suffix), _PLACEHOLDER.sub("", after_question.partition(marker)[2])
        own = self._closing_length(suffix, closing)
        end = len(section) - common_length(section[start:][::-1], suffix[own:][::-1])
        if template.any_stop.search(suffix, 0, own):
            return Reply(start, end, False)
        # As in GLM's, the next turn's first token may be the one that stops.
        if following := template.any_stop.match(section, len(section) - len(section[end:].lstrip())):
            return Reply(start, following.end(), False)
        # As in gpt-oss's, only the last reply may stop, while another token closes the earlier ones.
        if template.any_stop.search(closing) and self._ends_with_special(suffix[:own]):
            return Reply(start, end, False)
        reply = section[start:end].rstrip()
        return Reply(start, start + len(reply), not reply.endswith(tuple(template.stops)))

    def _closing_length(self, suffix: str, closing: str) -> int:
        """Return how much of the text after the placeholder belongs to its turn rather than the next."""
        if (common := common_length(suffix, closing)) == len(closing):
            return common
        specials = self._template.any_special
        spanning = (each.start() for each in specials.finditer(closing) if each.start() < common < each.end())
        common = next(spanning, common)
        found = None if self._ends_with_special(suffix[:common]) else specials.match(suffix, common)
        return found.end() if found else common

    def _ends_with_special(self, text: str) -> bool:
        return any(not text[found.end() :].strip() for found in self._template.any_special.finditer(text))

    def _start(self, number: int, section: str, latest: int) -> int:
        """Return where the generation prompt ends. The model writes all that follows, even before the content."""
        prompt, header = self._usual_prompt
        if self._messages[number - 1]["role"] not in ("user", "assistant", "system"):
            caller = next((at for at in reversed(range(number)) if self._messages[at]["role"] == "assistant"), 0)
            *turn, result = self._messages[caller:number]
            with contextlib.suppress(Exception):  # the template may want more of the chat
                prompt, header = self._prompt([*self._opening, *turn, result | {"content": _KEY}])
        if not header.strip() or (at := section.rfind(header, 0, latest)) < 0:
            return latest
        start = at + len(prompt if section.startswith(prompt, at) else header)
        return latest if self._template.any_stop.search(section, start, latest) else start

    @functools.cached_property
    def _usual_prompt(self) -> tuple[str, str]:
        return self._prompt(self._opening)

    def _prompt(self, messages: list[Message]) -> tuple[str, str]:
        """Return the generation prompt after these messages, and the part of it that earlier replies have."""
        closed = self._render(messages).rpartition(_KEY)[2]
        asked = self._render(messages, add_generation_prompt=True).rpartition(_KEY)[2]
        later = [{"role": "assistant", "content": _marker(0)}, {"role": "user", "content": "?"}]
        header = self._render(messages + later).partition(_marker(0))[0].rpartition(_KEY)[2]
        start, end = common_length(asked, closed), common_length(asked, header)
        if end < len(asked):  # "<think>" and "</think>" share no token
            end = len(re.sub("<[^>]*$", "", asked[:end]))
        start = start if asked[start:end].strip() else 0  # Mistral's has none but the end of the user's turn
        return asked[start:], asked[start:end]


def _marker(number: int, call: int | str = "") -> str:
    return f"{_KEY}@{number}@{call}@"


def _bordered(message: Message, number: int) -> Message:
    """Wrap the content in markers, inside any white space that a template may trim.

    System messages are unchanged, since a template may move them or search them for settings.
    """
    content, border = message["content"], f"{_KEY}~{number}~"
    if message["role"] in ("assistant", "system") or not (core := content.strip()):
        return message
    return message | {"content": content.replace(core, border + core + border, 1)}


def _placeholder(reply: Message, number: int) -> Message:
    """Replace the content with a marker. Tool calls are kept, since a template may name results after them."""

    def named(call: Any, marker: str) -> Any:
        if not isinstance(call, dict):
            return marker + str(call)
        key = "function" if "function" in call else "name"
        return call | {key: named(call.get(key, ""), marker)}

    reply = {key: value for key, value in reply.items() if key not in _REASONING}
    if not (calls := reply.get("tool_calls")):
        return reply | {"content": _marker(number)}
    if isinstance(calls, list):
        calls = [named(call, _marker(number, at)) for at, call in enumerate(calls)]
    else:
        calls = named(calls, _marker(number, 0))
    return reply | {"content": _marker(number) if reply["content"].strip() else reply["content"], "tool_calls": calls}


def _require_calls(placeholder: Message, *texts: str) -> None:
    markers = [found[0] for found in _PLACEHOLDER.finditer(str(placeholder.get("tool_calls")))]
    if not all(marker in text for marker in markers for text in texts):
        raise DroppedCalls


def common_length(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
