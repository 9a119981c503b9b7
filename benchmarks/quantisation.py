"""How far each precision moves trained models from float32, on a CPU: the reference ops, and ONNX.

python -m benchmarks.quantisation DATA --out benchmarks/results/quantisation.json
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import laya_jax
from benchmarks.report import table
from laya_jax import Backend
from laya_jax._util.atomic import atomic_file
from laya_jax.kernels.backend import BACKENDS, Implementation, Ops
from recipes.demo_tasks import Corpus
from tests.support.pretrained import MaskedWords, write_under_a_random_head

ROWS = 256
ONNX = "int8, in ONNX"
PRECISIONS = ("float16", "float16, and the stream too", "bfloat16", "int8", ONNX)
Found = dict[str, laya_jax.Changes]


def _with_a_narrow_stream(backend: Backend) -> Ops:
    """The reference, with the stream rounded as the Hopper kernels round it in a large step."""
    ops = BACKENDS["xla"].ops(backend)
    return ops._replace(project_add=lambda *operands: ops.project_add(*operands).narrowed())


def _exported(model: Path | str, out: Path) -> Path:
    return laya_jax.export(laya_jax.load(model, "cpu"), out, "onnx", "int8", check=["a"]).folder


@mock.patch.dict(BACKENDS, narrow=Implementation(_with_a_narrow_stream))
def on_the_encoder(corpus: Corpus, scratch: Path, wanted: Sequence[str]) -> Found:
    task = MaskedWords([it.text for it in corpus.train if not it.domain], ROWS)
    backends = {
        "float16": Backend("xla", "float16"),
        "float16, and the stream too": Backend("narrow", "float16"),
        "bfloat16": Backend("xla", "bfloat16"),
        "int8": Backend("xla", "int8"),
    }
    found = {name: task.changes(backend) for name, backend in backends.items() if name in wanted}
    if ONNX in wanted:
        model = write_under_a_random_head(scratch / "model")
        found[ONNX] = task.changes_in_onnx(_exported(model, scratch / "large"))
    return found


def on_the_demo(
    corpus: Corpus, scratch: Path, wanted: Sequence[str]
) -> Iterator[tuple[str, Found]]:
    banking = [it for it in corpus.test if not it.domain]
    models: dict[str, Path | str] = {"int8": "demo", ONNX: _exported("demo", scratch / "demo")}
    agents = {it: laya_jax.load(models[it], "cpu", dtype="int8") for it in models if it in wanted}
    agents = {"float32": laya_jax.load("demo", "cpu"), **agents}
    for count in (8, 77):
        rows = list(corpus.measuring_rows(banking, [count], seed=2))
        rows = [row for row in rows if "intent" in row["questions"]]
        runs = {
            name: laya_jax.evaluate(agent, rows, head_max_len="auto", draws=0).logits
            for name, agent in agents.items()
        }
        exact = runs.pop("float32")
        found = {name: laya_jax.compare(exact, run, draws=0).changes for name, run in runs.items()}
        yield f"Demo, {count} intents", found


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
    parser.add_argument(
        "--only", nargs="+", choices=PRECISIONS, help="measure these, and keep the file's others"
    )
    args = parser.parse_args()
    samples = json.loads(args.out.read_text()) if args.only else {}
    with tempfile.TemporaryDirectory() as scratch:
        given = Corpus(args.data), Path(scratch), args.only or PRECISIONS
        found = {"ModernBERT-large": on_the_encoder(*given), **dict(on_the_demo(*given))}
    for model, each in found.items():
        samples.setdefault(model, {}).update({name: it._asdict() for name, it in each.items()})
    with atomic_file(args.out) as file:
        file.write(json.dumps(samples, indent=1) + "\n")
    print(markdown(samples))


if __name__ == "__main__":
    main()
