"""The notebooks run, and are committed with their outputs.

To refresh those: jupyter execute --inplace notebooks/*.ipynb
The study fetches its data, unless STUDY_DATA names a folder that holds them.
"""

import json

import pytest

from tests.support.shared import SHARED
from tests.support.standins import ROOT

each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@each_notebook
def test_it_reads_well_unopened(path):
    cells = [it for it in json.loads(path.read_text("utf-8"))["cells"] if it["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert cells[0]["source"][0].startswith('MODEL = "demo"')
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert len(outputs) >= 3
    assert not [it for it in outputs if it["output_type"] == "error" or it.get("name") == "stderr"]


@pytest.mark.notebooks
@each_notebook
def test_it_runs(path, monkeypatch, small_folder):
    import nbclient
    import nbformat

    monkeypatch.delenv("LAYA_JAX_DETERMINISTIC")
    notebook = nbformat.read(path, 4)
    if "study" in path.stem:  # The demo model takes minutes over rows of so many options.
        if not SHARED.is_dir():
            pytest.skip("needs the ../shared folder")
        monkeypatch.setenv("STUDY_DATA", str(SHARED / "data"))
        notebook.cells[1].source += f"\nMODEL = {str(small_folder)!r}"
    nbclient.execute(notebook, cwd=path.parent, timeout=600)
    assert notebook.cells[1].execution_count == 1
