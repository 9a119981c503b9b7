"""How a matrix product is cut into tiles for a Hopper's cores."""

import dataclasses
import itertools
import math
from collections.abc import Mapping

from laya_jax.kernels.int8 import Operand, Quantised
from laya_jax.kernels.weights import Affine

_SWIZZLE_BYTES = 128
_SHARED_MEMORY_BYTES = 226 * 1024
_MAX_STAGES = 12
_FEW_TOKENS = 2048
# The most tokens for each number of splits, whose parts must be written and read back.
_MOST_TOKENS = {1: math.inf, 2: 512, 3: 192, 4: 128}


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block computes `rows` by `columns` of the product at a time."""

    rows: int
    columns: int
    cooperative: int = 1  # Warpgroups that share one tile, each taking some of its rows.
    ping_pong: int = 1  # Sets of partners that alternate, so that one stores while one multiplies.
    cluster: int = 1  # Blocks on neighbouring rows that share each load of the weights.
    splits: int = 1  # Parts of the summed axis. Each gets its own block and its own output.

    @property
    def warpgroups(self) -> int:
        return self.cooperative * self.ping_pong

    @property
    def step_bytes(self) -> int:
        """How much of each row a stage holds. A small tile's step is mostly barriers."""
        return _SWIZZLE_BYTES * (2 if self.rows == 64 and self.columns <= 128 else 1)

    def stages(self, steps: int, reserved_bytes: int) -> int:
        """As many stages as shared memory holds."""
        stage_bytes = self.step_bytes * (self.rows + self.columns)
        most = min(_MAX_STAGES, (_SHARED_MEMORY_BYTES - reserved_bytes) // stage_bytes)
        return max(2, min(steps, most))


SHAPES = (
    *(Tiles(64, columns) for columns in (32, 48, 64, 96, 128, 192)),
    *(Tiles(128, columns) for columns in (48, 64)),
    *(Tiles(128, columns, cooperative=2) for columns in (96, 128, 192, 256)),
    Tiles(192, 64),
)


def choose_tiles(
    x: Operand,
    linear: Affine,
    cores: int,
    for_many: Mapping[int, Tiles],
    *,
    unit: int = 16,
    may_split: bool = False,
) -> Tiles:
    """Choose the tiles for x's projection.

    Args:
        for_many: Those for products that keep every core busy, by the least number of tokens.
        unit: What the epilogue needs a tile's columns to be a multiple of.
        may_split: Whether the caller adds up the parts of a split sum.
    """
    tokens, columns = math.prod(x.shape[:-1]), linear.weight.shape[0]
    row_bytes = x.shape[-1] * (1 if isinstance(x, Quantised) else x.dtype.itemsize)

    def fits(tiles: Tiles) -> bool:
        has_rows = tokens % (tiles.rows * tiles.cluster) == 0
        has_steps = tiles.splits <= math.ceil(row_bytes / tiles.step_bytes)
        return has_rows and has_steps and tiles.columns <= columns and tiles.columns % unit == 0

    def waves(tiles: Tiles) -> int:
        blocks = tokens // tiles.rows * math.ceil(columns / tiles.columns) * tiles.splits
        return math.ceil(blocks / cores)

    def cost(tiles: Tiles) -> float:
        """About what one core loads. The two constants were fitted on an H100."""
        steps = 8 + math.ceil(row_bytes / _SWIZZLE_BYTES / tiles.splits)
        # Weights come from further away than the tokens, which the last kernel left in the cache.
        return waves(tiles) * steps * (tiles.rows + 1.5 * tiles.columns)

    counts = [count for count, most in _MOST_TOKENS.items() if tokens <= most]
    choices = itertools.product(SHAPES, counts if may_split else [1])
    split = (dataclasses.replace(shape, splits=splits) for shape, splits in choices)
    # The blocks of a split product take one tile each, so they must all run at once.
    usable = [tiles for tiles in split if fits(tiles) and (tiles.splits == 1 or waves(tiles) == 1)]
    cheapest = min(usable, key=cost, default=Tiles(64, 64))
    if tokens <= _FEW_TOKENS and waves(cheapest) == 1:
        return cheapest
    tuned = (for_many[least] for least in sorted(for_many, reverse=True) if least <= tokens)
    return next(filter(fits, tuned), cheapest)
