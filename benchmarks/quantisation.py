"""How far each precision moves trained models from float32, on a CPU through the reference ops.

python -m benchmarks.quantisation DATA --out benchmarks/results/quantisation.json
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import laya_jax
from benchmarks.report import table
from laya_jax import Backend
from laya_jax._util.atomic import atomic_file
from laya_jax.kernels.backend import BACKENDS, Implementation, Ops
from recipes.demo_tasks import Corpus
from tests.support.pretrained import MaskedWords

ROWS = 256


def _with_a_narrow_stream(backend: Backend) -> Ops:
    """The reference, with the stream rounded as the Hopper kernels round it in a large step."""
    ops = BACKENDS["xla"].ops(backend)
    return ops._replace(project_add=lambda *operands: ops.project_add(*operands).narrowed())


@mock.patch.dict(BACKENDS, narrow=Implementation(_with_a_narrow_stream))
def on_the_encoder(corpus: Corpus) -> dict[str, laya_jax.Changes]:
    task = MaskedWords([it.text for it in corpus.train if not it.domain], ROWS)
    backends = {
        "float16": Backend("xla", "float16"),
        "float16, and the stream too": Backend("narrow", "float16"),
        "bfloat16": Backend("xla", "bfloat16"),
        "int8": Backend("xla", "int8"),
    }
    return {name: task.changes(backend) for name, backend in backends.items()}


def on_the_demo(corpus: Corpus) -> Iterator[tuple[str, dict[str, laya_jax.Changes]]]:
    banking = [it for it in corpus.test if not it.domain]
    agents = [laya_jax.load("demo", "cpu", dtype=name) for name in ("float32", "int8")]
    for count in (8, 77):
        rows = list(corpus.measuring_rows(banking, [count], seed=2))
        rows = [row for row in rows if "intent" in row["questions"]]
        runs = (laya_jax.evaluate(it, rows, head_max_len="auto", draws=0).logits for it in agents)
        yield f"Demo, {count} intents", {"int8": laya_jax.compare(*runs, draws=0).changes}


def markdown(samples: dict[str, dict[str, dict[str, Any]]]) -> str:
    rows = [
        [
            *(model, precision, f"{it['n']:,}", it["changed"]),
            *(f"{1 - it['share']:.2%}", f"{it['mean']:.4f}", f"{it['largest']:.3f}"),
        ]
        for model, each in samples.items()
        for precision, it in each.items()
    ]
    header = ["Model", "Precision", "Answers", "Changed", "The same", "Mean Δp", "Largest Δp"]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that the demo's recipe reads")
    parser.add_argument("--out", type=Path, required=True, help="where the figures go, as JSON")
    args = parser.parse_args()
    corpus = Corpus(args.data)
    found = {"ModernBERT-large": on_the_encoder(corpus), **dict(on_the_demo(corpus))}
    samples = {
        model: {name: it._asdict() for name, it in each.items()} for model, each in found.items()
    }
    with atomic_file(args.out) as file:
        file.write(json.dumps(samples, indent=1) + "\n")
    print(markdown(samples))


if __name__ == "__main__":
    main()
