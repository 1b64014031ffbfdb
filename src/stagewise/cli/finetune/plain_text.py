"""Split plain text into pieces, since a tokenizer uses hundreds of bytes of memory per input character.

A run resumes only if its tokens are unchanged, and some tokenizers put a space before each piece. So the split points
at line starts must never move. Others are added only where those are too far apart.
"""

import re
from collections.abc import Iterable, Iterator

_PIECE = 2**16  # characters, after which a piece ends at the next line start
_MOST = 2 * _PIECE
_LINE_START = re.compile(r"(?<=\n)\S")  # not before white space, which a tokenizer joins to the line's end
# Places at which tokenizers end a token anyway, the surest first. The last serves scripts that have no spaces.
_BREAKS = [
    re.compile(f"(?s).+{place}") for place in (r"\w(?= \w)", r"\S(?= )", "[^\\W_](?=[\n\t,.\u3001\u3002\uff0c])")
]


def pieces(parts: Iterable[str]) -> Iterator[str]:
    text, due = "", _PIECE  # where in the text the next split at a line start may come
    for part in parts:
        text += part
        while (found := _LINE_START.search(text, max(due, 1), _MOST)) or len(text) >= _MOST:
            if found:
                split_at, due = found.start(), _PIECE
            else:
                split_at = next((at.end() for place in _BREAKS if (at := place.match(text, 0, _MOST))), _MOST - 2)
                due -= split_at
            yield text[:split_at]
            text = text[split_at:]
    if text:
        yield text
