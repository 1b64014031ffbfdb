"""What the engine must know about a model to form its micro-batches from rows."""

import math
from typing import NamedTuple

IGNORED_LABEL = -100


class RowFormat(NamedTuple):
    is_pair: bool = True  # a micro-batch is (inputs, labels), and not a dict
    pad_id: int = 0
    width: int = 1024  # of the hidden state, which sets the cost of attention relative to the rest
    packs: bool = False  # the model keeps rows apart by their `position_ids`
    shifts: bool = False  # its loss compares each position with the next one's label
    longest: float = math.inf  # past this length, a row's result depends on the others
    longest_pack: float = math.inf  # some models index a table or scale attention by a token's place in the pack
    dependence: str | None = None  # how the rows of a micro-batch are known to affect each other
