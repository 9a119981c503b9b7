"""The few (B, L) shapes that steps are compiled for, and packing rows into them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from laya_jax.model.batch import buffer_width

LENGTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
# Four to each doubling, for a CPU, which pays for padding in full.
FINE_LENGTHS = (32, 48, *(n << shift for shift in range(7) for n in (64, 80, 96, 112)), 8192)
# Five or ten questions about a text, packed in one line, would often leave a third of it empty.
_PACKED_LENGTHS = tuple(sorted((*LENGTHS, 1536, 3072)))
_GENERAL_LENGTHS = (512, 1024, 2048, 4096, 8192)
# From this size on, a further step costs less than the padding of a bucket that is not this full.
_SPLIT_TOKENS, _SNUG = 8192, 0.85
_OPTIONS_PER_ROW = 4  # A row with fewer still uses up this many of its line's option slots.


class Bucket(NamedTuple):
    """B lines of L tokens. The room for options and rows follows from L, so they never compile."""

    lines: int
    length: int

    @property
    def tokens(self) -> int:
        return self.lines * self.length

    @property
    def option_slots(self) -> int:
        # An option is a marker and a token at least. Long lines, mostly state, reserve less.
        return max(min(self.length, 1024) // 2, self.length // 4)

    @property
    def rows(self) -> int:
        return self.option_slots // _OPTIONS_PER_ROW

    @property
    def buffer_shape(self) -> tuple[int, int]:
        return self.lines, buffer_width(self.length, self.option_slots, self.rows)

    def __str__(self) -> str:
        return f"{self.lines} x {self.length:,}"

    def footprint(self, tokens: int, options: int) -> int:
        """The share of a line, in tokens, that a row uses up."""
        return max(tokens, max(options, _OPTIONS_PER_ROW) * (self.length // self.option_slots))


class Size(NamedTuple):
    """All that packing needs to know of a row."""

    tokens: int
    option_count: int


class Sizes(NamedTuple):
    """The sizes of several rows, oldest first, as columns."""

    tokens: Sequence[int]
    option_counts: Sequence[int]

    @property
    def oldest(self) -> Size:
        return Size(self.tokens[0], self.option_counts[0])

    @property
    def longest(self) -> Size:
        return Size(*max(zip(self.tokens, self.option_counts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Ladder:
    """Single lines of each length, then ever more lines of one length, up to a token budget."""

    longest_line: int  # Rows are packed into lines no longer than this, unless one is longer.
    token_budget: int  # For one step on one device. A single longer row still runs.
    devices: int = 1
    lengths: tuple[int, ...] = LENGTHS
    is_cramped: bool = False  # The device has run out of memory, so long rows get no spare room.

    @functools.cached_property
    def batched(self) -> tuple[Bucket, ...]:
        """The buckets for rows of ordinary length, smallest first. A long job runs in the last."""
        most = max(min(self.longest_line, self.token_budget), self.lengths[0])
        buckets = [Bucket(self.devices, length) for length in self.lengths if length <= most]
        while 2 * buckets[-1].tokens <= self.token_budget * self.devices:
            buckets.append(buckets[-1]._replace(lines=2 * buckets[-1].lines))
        return tuple(buckets)

    @functools.cached_property
    def long(self) -> tuple[Bucket, ...]:
        """The buckets for rows too long for those."""
        return tuple(Bucket(self.devices, n) for n in self.lengths if n > self.batched[-1].length)

    @functools.cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        return self.batched + self.long

    def usable_for(self, size: Size) -> list[Bucket]:
        """The buckets that hold a row, and go past the token budget only if it must."""
        if holds(self.batched[-1], size):
            return [bucket for bucket in self.batched if holds(bucket, size)]
        long = [bucket for bucket in self.long if holds(bucket, size)]
        return long[:1] if self.is_cramped else long

    def general_for(self, size: Size) -> Bucket:
        """A bucket that holds the row and serves most other work tolerably."""
        usable = self.usable_for(size)
        roomy = (bucket for bucket in usable if bucket.length in _GENERAL_LENGTHS)
        return next(roomy, max(usable, key=lambda bucket: bucket.length))


def default_ladder(
    platform: str,
    skips_masked_blocks: bool,
    max_len: int,
    token_budget: int | None,
    devices: int,
    waits: bool = True,
) -> Ladder:
    """`waits` says that each bucket is waited for, so that few are better."""
    # Where attention skips other rows' blocks, long lines cost nothing and pack tightly.
    # Otherwise it pays for the whole line, so a line is just long enough for any row.
    usual = next(length for length in LENGTHS if length >= max(512, max_len))
    # One line keeps a few of a CPU's cores busy, where a GPU needs many.
    budget = token_budget or (usual if platform == "cpu" else 16_384)
    if skips_masked_blocks:
        return Ladder(LENGTHS[-1], budget, devices, _PACKED_LENGTHS)
    is_fine = platform == "cpu" and not waits
    return Ladder(usual, budget, devices, FINE_LENGTHS if is_fine else LENGTHS)


def pack(sizes: Sizes, bucket: Bucket) -> list[list[int]]:
    """The indices of the rows in each line: in arrival order, each goes where it first fits.

    Rows that fit nowhere are left out. They lead the next step, so none waits for long.
    """
    needed = sizes.tokens
    if len(needed) == 1:
        return [[0], *[[]] * (bucket.lines - 1)]
    # Only a short row with many options can use up more than its tokens.
    if (smallest := min(needed)) < bucket.footprint(0, max(sizes.option_counts)):
        least = {count: bucket.footprint(0, count) for count in set(sizes.option_counts)}
        needed = list(map(max, needed, map(least.__getitem__, sizes.option_counts)))
    lines: list[list[int]] = [[] for _ in range(bucket.lines)]
    left: Sequence[int] = range(len(needed))
    for line in lines:
        room, skipped, candidates = bucket.length, [], iter(left)
        for index in candidates:
            if needed[index] > room:
                skipped.append(index)
                continue
            line.append(index)
            room -= needed[index]
            if room < smallest:
                break
        left = [*skipped, *candidates]
    return lines


def holds(bucket: Bucket, size: Size) -> bool:
    return size.tokens <= bucket.length and bucket.footprint(*size) <= bucket.length


def best_bucket(sizes: Sizes, ladder: Ladder, *, may_split: bool = False) -> Bucket:
    """Return the smallest bucket for all the rows, or failing that the largest for the first.

    With `may_split`, rows that would leave much of a large bucket empty first fill a smaller one.
    """
    full, oldest, count = ladder.batched[-1], sizes.oldest, len(sizes.tokens)
    if count == 1 or not holds(full, oldest):
        return next(bucket for bucket in ladder.buckets if holds(bucket, oldest))
    tokens, smaller = sum(sizes.tokens), None
    for bucket in ladder.batched:
        if not holds(bucket, oldest):
            continue
        if bucket.tokens >= tokens:
            is_loose = bucket.tokens >= _SPLIT_TOKENS and tokens < _SNUG * bucket.tokens
            if may_split and is_loose and smaller:
                return smaller
            if bucket is full or sum(map(len, pack(sizes, bucket))) == count:
                return bucket
        smaller = bucket
    return full


def usual_buckets(ladder: Ladder, max_len: int) -> list[Bucket]:
    """Enough that no row within `max_len` waits for a compile."""
    longest = best_bucket(Sizes([max_len], [1]), ladder)
    # Up to 1,024 tokens, a CPU's finer lengths save too little to be waited for.
    lengths = {*LENGTHS, longest.length, ladder.batched[-1].length}
    usual = (bucket for bucket in ladder.buckets if bucket in ladder.batched or bucket <= longest)
    return [bucket for bucket in usual if bucket.length in lengths or bucket.length > 1024]
