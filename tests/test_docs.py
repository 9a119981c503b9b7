"""The manual's examples run, and its links lead somewhere."""

import re
import shutil

import pytest

import laya_jax
from tests.support.standins import ROOT

MANUAL = (
    "api",
    "evaluation",
    "calibration",
    "training",
    "strategies",
)  # Each page goes on from those before.
PAGES = [
    ROOT / "README.md",
    ROOT / "convert/README.md",
    ROOT / "laya_jax/demo/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.mark.notebooks
def test_the_python_examples_run_on_a_stand_in(small_folder, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    agent = laya_jax.load(small_folder, dtype="float32")
    monkeypatch.setattr(laya_jax, "load", lambda name: agent)
    names = {"state": "a text"}
    for page in (ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in MANUAL)):
        for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            exec(example, names)
    assert len(names["results"]) == 2
    assert names["token_grads"].shape == names["embeddings"].shape


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        target = "" if linked.is_dir() or linked.suffix == ".png" else linked.read_text("utf-8")
        headings = [
            title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", target)
        ]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
