"""One call's rows, from their arrival in chunks until each chunk's logits are all back."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from laya_jax.prompt.chunks import Outputs
from laya_jax.prompt.rows import Rows
from laya_jax.runtime.buckets import Bucket, Sizes

Lines = list[list[int]]


class RowQueue:
    """A row's number counts from the call's first row, and its index from the first of `rows`.

    Steps take rows out of order and across chunks. Their outputs are kept as they came, with a note
    of where each row's logits lie, until one gather can put a whole chunk's in order.
    """

    def __init__(self) -> None:
        self.waiting_tokens = 0
        self._chunks: collections.deque[Rows] = collections.deque()
        self._joined: Rows | None = None
        self._first = self._end = 0  # The numbers of the rows that are held.
        self._waiting: list[int] = []  # Numbers, rising.
        self._outputs: collections.deque[tuple[int, NDArray[np.float32]]] = collections.deque()
        self._outputs_begin = self._outputs_end = 0  # Offsets count on through all outputs.
        self._option_offsets: dict[int, int] = {}
        self._action_offsets: dict[int, int] = {}
        self._actions = 0
        self._due = 0  # The first number whose logits are not back.

    def __bool__(self) -> bool:
        return bool(self._chunks)

    @property
    def rows(self) -> Rows:
        """Those of every unfinished chunk."""
        if self._joined is None:
            self._joined = Rows.concatenate(self._chunks)
        return self._joined

    def top_up(self, chunks: Iterator[Rows], tokens: int) -> None:
        """Draw chunks until so many tokens wait, or one is empty, as an endless stream's may be."""
        while self.waiting_tokens < tokens and (rows := next(chunks, None)) is not None:
            self._chunks.append(rows)
            numbers = range(self._end, self._end + len(rows.lengths))
            self._waiting += numbers
            self._joined, self._end = None, numbers.stop
            self.waiting_tokens += sum(rows.lengths)
            if not numbers:
                return

    def oldest(self, tokens: int, max_rows: int | None = None) -> Sizes:
        """As many of the waiting rows as it takes to reach `tokens`."""
        rows, first = self.rows, self._first
        indices = [number - first for number in self._waiting[:max_rows]]
        lengths = list(map(rows.lengths.__getitem__, indices))
        if self.waiting_tokens > tokens:
            count = bisect.bisect_left(list(itertools.accumulate(lengths)), tokens) + 1
            del indices[count:], lengths[count:]
        return Sizes(lengths, list(map(rows.option_counts.__getitem__, indices)))

    def locate(self, packed: Lines) -> Lines:
        """From places among the oldest waiting rows to indices."""
        waiting, first = self._waiting, self._first
        return [[waiting[place] - first for place in line] for line in packed]

    def start(self, indices: Lines) -> tuple[Lines, int]:
        """Strike rows from those that wait. Returns their numbers, and their tokens in all."""
        first = self._first
        lines = [[first + index for index in line] for line in indices]
        started = set(itertools.chain(*lines))
        self._waiting = list(itertools.filterfalse(started.__contains__, self._waiting))
        tokens = sum(map(self.rows.lengths.__getitem__, itertools.chain(*indices)))
        self.waiting_tokens -= tokens
        return lines, tokens

    def put_back(self, lines: Lines) -> None:
        """Have the rows of a failed step wait again, in their old places."""
        numbers = list(itertools.chain(*lines))
        self._waiting = sorted(self._waiting + numbers)
        self.waiting_tokens += sum(self.rows.lengths[number - self._first] for number in numbers)

    def finish(self, lines: Lines, bucket: Bucket, output: NDArray[np.float32]) -> None:
        """Keep a step's output: for each line, its option logits and then its action logits."""
        counts, first, width = self.rows.option_counts, self._first, output.shape[1]
        option_offsets, action_offsets = self._option_offsets, self._action_offsets
        self._actions = actions = (width - bucket.option_slots) // bucket.rows
        for line in lines:
            option = self._outputs_end
            action = option + bucket.option_slots
            for number in line:
                option_offsets[number], action_offsets[number] = option, action
                option, action = option + counts[number - first], action + actions
            self._outputs_end += width
        self._outputs.append((max(itertools.chain(*lines)), output.ravel()))
        while self._due in option_offsets:
            self._due += 1

    def pop_finished(self) -> Outputs | None:
        """The oldest chunk's logits, if they are all back."""
        if not self._chunks or self._first + len(self._chunks[0].lengths) > self._due:
            return None
        rows = self._chunks.popleft()
        numbers = range(self._first, self._first + len(rows.lengths))
        self._joined, self._first = None, numbers.stop
        if not numbers:
            return Outputs.empty()
        outputs = self._gather(rows, numbers)
        while self._outputs and self._outputs[0][0] < self._first:  # Its last row has left.
            self._outputs_begin += len(self._outputs.popleft()[1])
        return outputs

    def _gather(self, rows: Rows, numbers: range) -> Outputs:
        outputs, begin = [output for _, output in self._outputs], self._outputs_begin
        options = zip(map(self._option_offsets.pop, numbers), rows.prompts, strict=True)
        wanted = [at - begin + slot for at, prompt in options for slot in prompt.shown_at]
        edge, slots = len(wanted), range(-begin, self._actions - begin)
        wanted += [at + slot for at in map(self._action_offsets.pop, numbers) for slot in slots]
        values = (np.concatenate(outputs) if len(outputs) > 1 else outputs[0]).take(wanted)
        is_finite = math.isfinite(sum(values.tolist()))  # Doubles cannot overflow on such a sum.
        return Outputs(values[:edge], values[edge:].reshape(len(numbers), -1), is_finite)
