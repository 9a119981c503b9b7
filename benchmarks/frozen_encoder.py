"""What further epochs cost when the encoder is frozen, and so runs only in the first.

Each run has a process of its own, so that both pay for compiling.

python -m benchmarks.frozen_encoder MODEL [EPOCHS]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import laya_jax
from benchmarks.workloads import QUESTIONS, Texts

ROWS, BATCH_SIZE, EPOCHS = 256, 32, (1, 5)


def measure(model: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.frozen_encoder", str(model)]
    runs = [json.loads(subprocess.check_output([*command, str(epochs)])) for epochs in EPOCHS]
    return {"rows": ROWS, "batch_size": BATCH_SIZE, "runs": runs}


def timed_run(model: Path, epochs: int) -> dict[str, Any]:
    texts, options = Texts(model), QUESTIONS["team"]["criteria"]
    rows = [{"text": texts.of(5 + n % 20), "team": options[n % 3]} for n in range(ROWS)]
    with tempfile.TemporaryDirectory() as scratch:
        start, processor = time.perf_counter(), time.process_time()
        laya_jax.train(
            *(model, rows, QUESTIONS),
            out=Path(scratch, "out"),
            device="cpu",
            tune="head",
            epochs=epochs,
            batch_size=BATCH_SIZE,
            holdout=0,
        )
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - processor
    return {"epochs": epochs, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(json.dumps(timed_run(folder, int(sys.argv[2])) if sys.argv[2:] else measure(folder)))
