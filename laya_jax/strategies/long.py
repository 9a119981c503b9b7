"""Reading a long state in overlapping windows."""

import array
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from laya_jax.errors import ArgumentError, QuestionError, TruncationWarning, require_count, warn
from laya_jax.inference.results import Answer, Result, Usage, Window
from laya_jax.prompt.prompts import Budget, Prompt
from laya_jax.prompt.questions import QuestionId
from laya_jax.prompt.states import CheckedState, State
from laya_jax.prompt.tokenizer import Tokenizer

_WINDOWS_AT_ONCE = 18  # About a first chunk's worth.


class SlidingWindow(NamedTuple):
    """In tokens."""

    window: int
    stride: int
    fits_whole: int  # A state up to this long is read in one piece.

    @classmethod
    def of(
        cls, budget: Budget, prompts: Sequence[Prompt], window: int | None, stride: int | None
    ) -> "SlidingWindow":
        window = require_count("window", window or 0, 0)
        stride = require_count("stride", stride or 0, 0)
        wanted = window or max(64, budget.max_len - budget.head_max_len - 8)
        room = min((prompt.room - 1 for prompt in prompts), default=wanted)
        if room < 1:
            raise QuestionError(
                f"the options fill all of max_len={budget.max_len} and leave no room for a window; "
                "narrow them first with predict_shortlist"
            )
        if stride > wanted:
            raise ArgumentError(
                f"stride={stride} would skip text between windows of {wanted} tokens"
            )
        if window > room or wanted >= 2 * room:
            warn(
                f"the questions leave room for windows of {room} tokens, not {wanted}",
                TruncationWarning,
            )
        size = min(wanted, room)
        step = stride if 0 < stride <= size else max(1, size // 2)
        return cls(size, step, size if window else room)


def read(
    state: State,
    tokenizer: Tokenizer,
    windows: SlidingWindow,
    answer: Callable[[Iterable[CheckedState]], Iterator[Result]],
) -> Result:
    """All windows go through `answer` as one stream, and only the best answers are kept."""
    document = _Document(state.text, tokenizer)
    if not document.is_longer_than(windows.fits_whole):
        (whole,) = answer([state])
        whole["usage"]["windows"] = 1
        return whole

    ids, results = document.ids, answer(document.texts(windows))
    best: dict[QuestionId, Answer] = {}
    usage: Usage = {"input_tokens": 0, "output_tokens": 0}
    unread, cut = 0, dict[QuestionId, None]()
    for index, result in enumerate(results):
        start = index * windows.stride
        end = min(start + windows.window, len(ids))
        for name, given in result["answers"].items():
            if name not in best or _strength(given) > _strength(best[name]):
                given["window"] = Window(index=index, token_start=start, token_end=end, count=0)
                best[name] = given
        used = result["usage"]
        usage = used | {"input_tokens": usage["input_tokens"] + used["input_tokens"]}
        # Tokenised again, a window can outgrow its room. The next one usually covers the loss.
        overlap = 0 if end == len(ids) else windows.window - windows.stride
        if (missed := used.get("state_tokens_dropped", 0) - overlap) > 0:
            unread += missed
            cut |= dict.fromkeys(used["truncated_questions"])
    if best:
        usage["state_tokens"], usage["state_tokens_dropped"] = len(ids), unread
        usage["truncated"], usage["truncated_questions"] = unread > 0, list(cut)
    usage["windows"] = index + 1
    for given in best.values():
        given["window"]["count"] = usage["windows"]
    return {"model": result["model"], "answers": best, "usage": usage}


class _Document:
    """A text that is tokenised only as far as it is read, so that the device starts early."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.ids = array.array("i")
        self._tokenizer, self._coming = tokenizer, tokenizer.encode_gradually(text)

    def is_longer_than(self, tokens: int) -> bool:
        while len(self.ids) <= tokens and (more := next(self._coming, None)) is not None:
            self.ids.fromlist(more)
        return len(self.ids) > tokens

    def texts(self, windows: SlidingWindow) -> Iterator[str]:
        """Each window is turned into text and read afresh, as upstream reads it."""
        some: list[list[int]] = []
        for start in itertools.count(0, windows.stride):
            is_last = not self.is_longer_than(start + windows.window)
            some.append(self.ids[start : start + windows.window].tolist())
            if is_last or len(some) == _WINDOWS_AT_ONCE:
                yield from self._tokenizer.decode(some)
                some = []
            if is_last:
                return


def _strength(answer: Answer) -> float:
    """A statement holds for the document if it holds anywhere in it."""
    return answer["noul"] if answer["type"] == "noul" else answer["answer_confidence"]
