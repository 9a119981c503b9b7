"""The empty dicts and lists that results are built in.

Only making a container sets off a garbage collection, and only survivors that the collector tracks
lead to a full one. An empty dict is not tracked. So a batch that makes its containers first, and
fills them afterwards, is seldom stopped for a full collection.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from laya_jax.prompt.questions import Question

_ROWS_AT_ONCE = 32_768  # A few milliseconds' work, which the steps in flight cover.
_FEW_STATES = 64  # Too few to set off a collection.
_DICTS_IN_A_RESULT = 3
_DICTS_IN_AN_ANSWER = {"noul": 2, "choice": 3, "score": 4}


class Blanks(NamedTuple):
    """By default, each is made when it is needed."""

    new_dict: Callable[[], Any] = dict
    new_list: Callable[[], Any] = list

    @classmethod
    def for_batch(cls, states: int, questions: Sequence[Question]) -> "Blanks":
        if states < _FEW_STATES:
            return AS_NEEDED
        dicts = _DICTS_IN_A_RESULT + sum(_DICTS_IN_AN_ANSWER[it.type] for it in questions)
        block = max(1, _ROWS_AT_ONCE // max(1, len(questions)))
        supplies = _in_bulk(dict, dicts, states, block), _in_bulk(list, 1, states, block)
        return cls(*(functools.partial(next, supply) for supply in supplies))


AS_NEEDED = Blanks()


def _in_bulk(make: Callable[[], Any], each: int, states: int, block: int) -> Iterator[Any]:
    for start in range(0, states, block):
        yield from [make() for _ in range(each * min(block, states - start))]
    yield from iter(make, None)
