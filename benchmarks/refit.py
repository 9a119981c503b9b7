"""The time and memory of a refit, each case in a new process, so that first calls are counted.

For `calibrate` the options have biases, so that its search has more to find than a temperature.

python -m benchmarks.refit FITTER ROWS OPTIONS
"""

import importlib
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.comparisons import timed
from laya_jax import Logits, calibrate

PLANTED = 2.5
CASES = [
    ("calibrate", 5_000, 4),
    ("calibrate", 5_000, 77),
    ("calibrate", 5_000, 150),
    ("calibrate", 100_000, 4),
    ("calibrate", 1_000_000, 4),
    ("calibrate", 100_000, 77),
    ("laya_jax.fit_temperatures", 100_000, 4),
    ("laya.fit_temperatures", 100_000, 4),
    ("laya_jax.fit_temperatures", 100_000, 77),
    ("laya.fit_temperatures", 100_000, 77),
]


def measure() -> list[dict[str, Any]]:
    has_upstream = importlib.util.find_spec("laya")
    commands = [
        [sys.executable, "-m", "benchmarks.refit", *map(str, case)]
        for case in CASES
        if has_upstream or not case[0].startswith("laya.")
    ]
    return [json.loads(subprocess.check_output(command)) for command in commands]


def one_case(fitter: str, rows: int, options: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    honest = 2 * rng.standard_normal((rows, options), np.float32)
    labels = (honest + rng.gumbel(size=honest.shape)).argmax(1)
    is_ours = fitter == "calibrate"
    biases = np.cos(np.arange(options, dtype=np.float32)) if is_ours else 0
    table = Logits.from_logits(PLANTED * honest + biases, labels, question_ids="q")
    call: Any = (
        calibrate if is_ours else importlib.import_module(fitter.partition(".")[0]).fit_temperatures
    )
    # Both libraries get the same list of records. The second call is at a new size.
    inputs = [it if is_ours else it.records() for it in (table, table[: rows - 7])]

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _memory("VmRSS")
    (first, _), (again, fit) = (timed(call, it) for it in inputs)
    found = fit.calibration.temperatures.by_type if is_ours else fit["temperature"]
    case = {"fitter": fitter, "rows": rows, "options": options, "temperature": found[0]}
    return case | {"first_s": first, "again_s": again, "peak_bytes": _memory("VmHWM") - before}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    fitter, *sizes = sys.argv[1:]
    print(json.dumps(one_case(fitter, *map(int, sizes))))
