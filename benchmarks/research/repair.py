"""How much refitting repairs calibration on Banking77, by the number of options."""

from pathlib import Path

import typer

import laya_jax
from benchmarks.report import table
from benchmarks.research.data import among_others, banking77


def main(file: Path, model: str = "english", limit: int = 1000) -> None:
    agent, pairs, lines = laya_jax.load(model), banking77(file), []
    for options in (2, 8, 32):
        report = laya_jax.evaluate(agent, among_others(pairs, options, limit), draws=0)
        fit = laya_jax.calibrate(report.logits, portable=True)
        values = fit.before.accuracy, fit.before.ece, fit.after.ece, fit.before.nll, fit.after.nll
        lines.append([options, fit.method, *(f"{value:.3f}" for value in values)])
    print(table(["Options", "Method", "Accuracy", "ECE", "after", "NLL", "after"], lines))


if __name__ == "__main__":
    typer.run(main)
