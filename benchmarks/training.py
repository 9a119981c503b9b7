"""Full fine-tuning against upstream's trainer, on the same mixed-length rows.

Each contender has a process of its own, for its peak memory, and its second epoch is timed.

python -m benchmarks.training MODEL CONTENDER
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.workloads import QUESTIONS, Texts

ROWS = 1280
CAPS = {"laya-jax, capped at 16 GB": 16e9}  # For JAX's pool.
# All make one update of every 64 rows, with RLCD.
CONTENDERS: dict[str, dict[str, Any]] = {
    "laya-jax": {},
    "laya-jax, LoRA": {"tune": "lora"},
    "laya-jax, capped at 16 GB": {},
    "laya-jax, cuDNN": {"kernels": "cudnn"},
    "laya, its defaults": {},
    "laya, 32 rows at a time, no checkpointing": {
        "micro_batch": 32,
        "grad_accum": 2,
        "gradient_checkpointing": False,
    },
}


def measure(model: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.training", str(model)]
    runs = {}
    for name in CONTENDERS:
        share = (
            {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(CAPS[name] / _card_bytes())}
            if name in CAPS
            else {}
        )
        runs[name] = json.loads(subprocess.check_output([*command, name], env=os.environ | share))
    return runs


def _card_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query)) * 2**20


def ours(model: Path, rows: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any]:
    import jax

    import laya_jax

    times: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        laya_jax.train(
            model,
            rows,
            out=Path(scratch, "out"),
            epochs=2,
            holdout=0,
            progress=lambda *_: times.append(time.perf_counter()),
            **settings,
        )
    middle, memory = times[len(times) // 2 - 1], jax.devices()[0].memory_stats()
    seconds = {"first_s": middle - start, "second_s": times[-1] - middle}
    return seconds | {"peak_bytes": memory["peak_bytes_in_use"], "limit": memory["bytes_limit"]}


def upstream(model: Path, rows: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any]:
    import torch
    from laya import train

    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape.
    start, times = time.perf_counter(), list[float]()
    network, tokenizer, _ = train.load_checkpoint(str(model))
    items, skipped = train.items_from_rows(tokenizer, rows, 512, 192)
    if len(items) != len(rows):
        raise ValueError(f"upstream skipped rows: {skipped}")
    train.train_model(
        *(network, tokenizer, items, train.TrainConfig(epochs=2, **settings)),
        *(torch.device("cuda"), 512, 192),
        on_epoch_end=lambda *_: times.append(time.perf_counter()),
    )
    tokens = sum(len(train.encode_item(tokenizer, item, 512, 192)["ids"]) for item in items)
    seconds = {"first_s": times[0] - start, "second_s": times[1] - times[0]}
    return seconds | {"peak_bytes": torch.cuda.max_memory_allocated(), "tokens": tokens}


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    options = QUESTIONS["team"]["criteria"]
    labelled = [
        {"state": text, "questions": QUESTIONS, "expected": {"team": options[index % 3]}}
        for index, text in enumerate(Texts(folder).mixed(ROWS))
    ]
    with contextlib.redirect_stdout(sys.stderr):
        found = (ours if name.startswith("laya-jax") else upstream)(
            folder, labelled, CONTENDERS[name]
        )
    print(json.dumps(found))
