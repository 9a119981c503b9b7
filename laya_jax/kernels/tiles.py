"""How a matrix product is cut into tiles."""

import dataclasses
from collections.abc import Mapping

STEP_BYTES = 128  # One stage holds this much of each row: the widest swizzle.
_SHARED_MEMORY_BYTES = 226 * 1024
_MAX_STAGES = 12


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

    def stages(self, steps: int, reserved_bytes: int) -> int:
        """As many stages as shared memory holds."""
        stage_bytes = STEP_BYTES * (self.rows + self.columns)
        most = min(_MAX_STAGES, (_SHARED_MEMORY_BYTES - reserved_bytes) // stage_bytes)
        return max(2, min(steps, most))


def choose_tiles(table: Mapping[int, Tiles], rows: int, columns: int, steps: int) -> Tiles:
    """The entry of `table` for the most rows, up to `rows`, whose tiles fit the product."""
    for min_rows, tiles in sorted(table.items(), reverse=True):
        fits = rows % (tiles.rows * tiles.cluster) == 0 and tiles.columns <= columns
        if min_rows <= rows and fits and tiles.splits <= steps:
            return tiles
    return Tiles(64, 64)
