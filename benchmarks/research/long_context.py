"""Accuracy when a Banking77 request follows ever more unrelated text, up to 8,192 tokens."""

from pathlib import Path

import typer

import laya_jax
from benchmarks.report import table
from benchmarks.research.data import Row, among_others, banking77, share
from benchmarks.workloads import passages

_BESIDE_FILLER = 192  # Tokens left for the question and the request.


def main(file: Path, filler: Path, model: str = "english", limit: int = 50) -> None:
    """FILLER is a file of texts, such as EmoBank's."""
    agent, rows, lines = laya_jax.load(model), list(among_others(banking77(file), 8, limit)), []
    lengths = (512, 2048, 8192)
    leads = passages(agent.folder, filler, [length - _BESIDE_FILLER for length in lengths])
    for length, lead in [(512, ""), *zip(lengths, leads, strict=True)]:
        buried: list[Row] = [row | {"state": f"{lead}\n{row['state']}".strip()} for row in rows]
        report = laya_jax.evaluate(agent, buried, max_len=length)
        windowed = sum(
            agent.predict_long(row["state"], row["questions"])["answers"]["intent"].get("choice")
            == row["expected"]["intent"]
            for row in buried
        )
        cells = share(report.figures["accuracy"]), report.config["truncated"]
        lines.append(
            [f"{length:,}" if lead else "No filler", *cells, f"{windowed / len(rows):.2f}"]
        )
    print(table(["Tokens", "In one row", "Rows cut", "In windows"], lines))


if __name__ == "__main__":
    typer.run(main)
