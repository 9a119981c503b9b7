"""`laya-jax compare`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_jax._util.files import expanded
from laya_jax.cli import options, terminal
from laya_jax.display.writers import save_report
from laya_jax.evaluation import compare as runs
from laya_jax.metrics.calibration_error import BINS


def compare(
    baseline: Annotated[Path, typer.Argument()],
    candidates: Annotated[list[Path], typer.Argument()],
    *,
    report: Path | None = None,
    as_json: options.AsJson = False,
    bins: int = BINS,
    seed: options.Seed = 0,
) -> None:
    """Show what changed between runs on the same texts, with or without labels.

    Args:
        baseline: Read the first run from these saved logits, or from another model's outputs.
        candidates: Compare each of these files with the baseline.
        report: Write the comparison to this .html, .json, .md, .tex or .txt file.
        as_json: Print JSON in place of tables.
        bins: Use this many bins for the binned calibration errors.
        seed: Draw the resamples from this seed.
    """
    files = {str(path): expanded(path) for path in candidates}
    options.check_outputs([report], [baseline, *files.values()])
    options.check_report(report, ".html", ".htm", ".json", ".md", ".tex", ".txt")
    given = files if len(candidates) > 1 else candidates[0]
    result = runs.compare(baseline, given, seed=seed, bins=bins)
    if report:
        save_report(report, result)
    terminal.present(result, as_json=as_json, saved=[report])
