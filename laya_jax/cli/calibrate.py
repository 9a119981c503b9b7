"""`laya-jax calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from laya_jax.calibration import refit
from laya_jax.calibration.methods import method_names
from laya_jax.cli import options, terminal

_guarantee = options.in_panel("Guarantees")


@options.grouped
def calibrate(
    file: Annotated[
        Path, typer.Argument(help="Saved logits, or JSON Lines of `logits` or `probs` with `gold`.")
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Where to write the calibration file.")
    ] = None,
    method: Annotated[
        str,
        typer.Option(help=f"Fit this method, one of {', '.join(method_names())}."),
    ] = "auto",
    portable: Annotated[
        bool, typer.Option("--portable", help="Choose only among what upstream can apply.")
    ] = False,
    folds: Annotated[int, typer.Option(help="For the held-out figures.")] = 5,
    report: Annotated[Path | None, typer.Option(help="Write a .html page.")] = None,
    as_json: options.AsJson = False,
    seed: options.Seed = 0,
    target_error: Annotated[
        float | None, _guarantee("Abstain so that accepted answers are wrong at most this often.")
    ] = None,
    certainty: Annotated[float, _guarantee("How surely --target-error must hold.")] = 0.95,
    coverage: Annotated[
        float | None, _guarantee("Give sets of options that hold the label this often.")
    ] = None,
) -> None:
    """Refit a model's confidence from its saved outputs. No model is loaded."""
    options.check_outputs([out, report], [file])
    options.check_report(report, ".html", ".htm")
    with terminal.stderr.status("Fitting"):
        fit = refit.calibrate(
            file,
            method,
            folds=folds,
            portable=portable,
            target_error=target_error,
            certainty=certainty,
            coverage=coverage,
            seed=seed,
        )
    if out:
        fit.save(out)
    if report:
        fit.save_html(report)
    terminal.present(fit, as_json=as_json, saved=[out, report])
