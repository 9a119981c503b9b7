"""How often the order of the options changes an answer on Banking77."""

from pathlib import Path

import typer

import laya_jax
from benchmarks.report import table
from benchmarks.research.data import among_others, banking77, share


def main(file: Path, model: str = "english", limit: int = 500, orders: int = 3) -> None:
    agent, pairs, lines = laya_jax.load(model), banking77(file), []
    for options in (2, 4, 8, 16):
        report = laya_jax.evaluate(agent, among_others(pairs, options, limit), option_orders=orders)
        lines.append(
            [options, *(share(report.figures[name]) for name in ("accuracy", "flip_rate"))]
        )
    print(table(["Options", "Accuracy", "Flip rate"], lines))


if __name__ == "__main__":
    typer.run(main)
