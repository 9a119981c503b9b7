"""The few (B, L) shapes that steps are compiled for."""

import dataclasses
import functools
from typing import NamedTuple

from laya_jax.model.batch import buffer_width

LENGTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)


class Bucket(NamedTuple):
    """B lines of L tokens. The room for options and rows follows from L, so they never compile."""

    lines: int
    length: int

    @property
    def tokens(self) -> int:
        return self.lines * self.length

    @property
    def tokens_per_option(self) -> int:
        # An option is a marker and a token at least. Long lines, mostly state, reserve less.
        return 2 if self.length <= 1024 else 4

    @property
    def tokens_per_row(self) -> int:
        return 4 * self.tokens_per_option

    @property
    def options(self) -> int:
        return self.length // self.tokens_per_option

    @property
    def rows(self) -> int:
        return self.length // self.tokens_per_row

    @property
    def buffer_shape(self) -> tuple[int, int]:
        return self.lines, buffer_width(self.length, self.options, self.rows)

    def footprint(self, tokens: int, options: int) -> int:
        """The share of a line, in tokens, that a row uses up."""
        return max(tokens, options * self.tokens_per_option, self.tokens_per_row)


@dataclasses.dataclass(frozen=True)
class Ladder:
    """Single lines of each length, then ever more lines of one length, up to a token budget."""

    longest_line: int  # Rows are packed into lines no longer than this, unless one is longer.
    token_budget: int  # For one step on one device. A single longer row still runs.
    devices: int = 1

    @functools.cached_property
    def batched(self) -> tuple[Bucket, ...]:
        """The buckets for rows of ordinary length, smallest first. A long job runs in the last."""
        most = max(min(self.longest_line, self.token_budget), LENGTHS[0])
        buckets = [Bucket(self.devices, length) for length in LENGTHS if length <= most]
        while 2 * buckets[-1].tokens <= self.token_budget * self.devices:
            buckets.append(buckets[-1]._replace(lines=2 * buckets[-1].lines))
        return tuple(buckets)

    @functools.cached_property
    def long(self) -> tuple[Bucket, ...]:
        """The buckets for rows too long for those."""
        return tuple(Bucket(self.devices, n) for n in LENGTHS if n > self.batched[-1].length)

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        return self.batched + self.long


def default_ladder(
    platform: str, is_pallas: bool, max_len: int, token_budget: int | None, devices: int
) -> Ladder:
    # The Pallas attention skips other rows' blocks, so long lines cost nothing and pack tightly.
    # XLA's pays for the whole line, so there a line is just long enough for any row.
    usual = next(length for length in LENGTHS if length >= max(512, max_len))
    # A CPU's matrix products are at full speed on one line, where a GPU needs many.
    budget = token_budget or (usual if platform == "cpu" else 16_384)
    return Ladder(LENGTHS[-1] if is_pallas else usual, budget, devices)
