"""How often the intervals hold the truth, and how often `compare` stars a difference.

python -m benchmarks.intervals --out benchmarks/results/intervals.json
"""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import report, simulation
from benchmarks.simulation import ECES, Model, Tally, Task
from laya_jax._util.atomic import atomic_file
from laya_jax.metrics.registry import METRICS

DRAWS = 300
# Classes, rows, and rows to a state.
_GRID = [*itertools.product((2, 10, 150), (100, 2000), (1, 5)), (2, 300, 1), (10, 300, 5)]
_Study = tuple[str, str, Tally]  # What is measured, the setting, and the counts.


def reports() -> Iterator[_Study]:
    usual = (Model(0.77), Model(0.6, 2.5), Model(0.97, 4))
    settings = [(Task(k, per), model, n) for (k, n, per), model in itertools.product(_GRID, usual)]
    settings += [(Task(77), Model(0.8), rows) for rows in (150, 300, 1000)]
    settings += [(Task(k, skew=1), Model(0.8), n) for k in (4, 30) for n in (100, 2000)]
    settings += [(Task(k, label_noise=0.03), Model(0.97), 100) for k in (2, 10)]
    settings += [(Task(2, skew=4), Model(0.8), 100), (Task(5, kind="score"), Model(0.97, 4), 100)]
    for setting in settings:
        yield "reports", repr(setting), simulation.tally_reports(*setting, DRAWS)


def comparisons() -> Iterator[_Study]:
    pairs = {
        "calibrated pairs": (Model(0.77), Model(0.93, evidence=1)),
        "equal pairs": (Model(0.97, 4), Model(0.97, 4, evidence=1)),
    }
    for (classes, rows, per), (study, pair) in itertools.product(_GRID, pairs.items()):
        setting = Task(classes, per), *pair, rows
        yield study, repr(setting), simulation.tally_comparisons(*setting, DRAWS)
    for classes, accuracy in itertools.product((2, 77), (0.77, 0.93)):
        setting = Task(classes), Model(accuracy), Model(accuracy, 2.5), 1000
        yield (
            f"tempered pairs, {accuracy:.0%}",
            repr(setting),
            simulation.tally_comparisons(*setting, DRAWS),
        )


def fits_and_curves() -> Iterator[_Study]:
    for classes, rows, per in itertools.product((2, 40), (100, 1000), (1, 5)):
        task = Task(classes, per)
        for model in (Model(0.77, 2.5), Model(0.97, 4)):
            yield "fits", repr((task, model, rows)), simulation.tally_fits(task, model, rows, DRAWS)
        yield "curves", repr((task, rows)), simulation.tally_curves(task, Model(0.9), rows, DRAWS)


def markdown(samples: list[dict[str, Any]]) -> str:
    """For each study, the extremes over its settings and metrics."""
    rows = []
    for study in dict.fromkeys(sample["study"] for sample in samples):
        own = [sample for sample in samples if sample["study"] == study]
        missed = max(
            count / it["given"][name] for it in own for name, count in it["missed"].items()
        )
        starred = [
            count / DRAWS
            for sample in own
            for name, count in sample["starred"].items()
            if study == "equal pairs" or ("pairs" in study and name in ECES)
        ]
        stars = f"{min(starred):.1%} to {max(starred):.1%}" if starred else "-"
        rows.append([study.capitalize(), len(own), f"{missed:.1%}", stars])
    return report.table(["Study", "Settings", "Misses, at most", "Starred"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="where the counts go, as JSON")
    parser.add_argument("--metrics", nargs="+", choices=METRICS, help="study just these")
    args, samples = parser.parse_args(), []
    for name in set(METRICS) - set(args.metrics or METRICS):
        del METRICS[name]
    others = () if args.metrics else fits_and_curves()
    for study, setting, tally in itertools.chain(reports(), comparisons(), others):
        counts = {
            field.name: dict(getattr(tally, field.name)) for field in dataclasses.fields(tally)
        }
        samples.append({"study": study, "setting": setting, **counts})
        print(study, setting, tally.missed.most_common(2), file=sys.stderr, flush=True)
    with atomic_file(args.out) as file:
        file.write(json.dumps(samples) + "\n")
    print(markdown(samples))


if __name__ == "__main__":
    main()
