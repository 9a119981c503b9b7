"""Intent accuracy in each language of xSID, from the English model alone and with routing."""

from pathlib import Path

import typer

import laya_jax
from benchmarks.report import table
from benchmarks.research.data import among_others, share, xsid


def main(
    folder: Path, english: str = "english", multilingual: str = "multilingual", limit: int = 500
) -> None:
    # The language is a tag, since as `language` it would tell the router the answer.
    rows = [
        row | {"tags": [language]}
        for language, pairs in xsid(folder).items()
        for row in among_others(pairs, 8, limit)
    ]
    router = laya_jax.Router({"english": english, "multilingual": multilingual})
    alone, routed = (laya_jax.evaluate(it, rows) for it in (router.load("english"), router))
    confidence, accuracy = alone.by("tag", "mean_confidence"), routed.by("tag")
    lines = [
        [name, it.n, share(it), f"{confidence[name].value:.2f}", share(accuracy[name])]
        for name, it in alone.by("tag").items()
    ]
    print(table(["Language", "n", "English model", "Its confidence", "With routing"], lines))


if __name__ == "__main__":
    typer.run(main)
