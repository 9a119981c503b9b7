"""The package's structure: imports point one way, and importing has no side effects."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest

from tests.support.standins import ROOT

# Each may import only from itself and from those before it.
ORDER = [
    *("errors", "_util", "prompt", "kernels", "model", "checkpoints", "runtime", "datasets"),
    *("calibration", "logits", "metrics", "display", "plots", "fitting", "inference", "strategies"),
    *("inspection", "agent", "routing", "evaluation", "training", "exports", "server", "cli"),
    "__init__",
]
SOURCES = sorted((ROOT / "laya_jax").rglob("*.py"))
SCRIPTS = ["benchmarks", "convert", "recipes"]


def part_of(file):
    return file.relative_to(ROOT / "laya_jax").parts[0].removesuffix(".py")


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def imports(file):
    """Every name that a file imports, also within functions or for annotations."""
    names = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def test_imports_point_one_way():
    upward = [
        f"{file.name} imports {name}"
        for file in SOURCES
        for name in imports(file)
        if name.startswith("laya_jax.")
        and ORDER.index(name.split(".")[1]) > ORDER.index(part_of(file))
    ]
    assert upward == []


def test_no_modules_import_each_other():
    files = {module_of(file): file for file in SOURCES}
    graph = {}
    for module, file in files.items():
        names = imports(file)
        # A name is either a module's, or that of something in one.
        imported = {name if name in files else name.rpartition(".")[0] for name in names}
        graph[module] = imported & files.keys()
    assert "laya_jax.errors" in graph["laya_jax.agent"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the cycle.


@pytest.mark.parametrize("folder", SCRIPTS)
def test_scripts_import_neither_other_scripts_nor_tests(folder):
    roots = {
        name.split(".")[0] for file in ROOT.glob(f"{folder}/**/*.py") for name in imports(file)
    }
    assert "laya_jax" in roots
    assert roots & {"tests", *SCRIPTS} <= {folder}


def test_no_warning_is_silenced_by_its_prose():
    assert [file.name for file in SOURCES if "filterwarnings(" in file.read_text("utf-8")] == []


@pytest.mark.parametrize("part", ["prompt", "datasets", "logits", "metrics", "display"])
def test_host_code_uses_no_jax(part):
    names = {
        name.split(".")[0] for file in SOURCES if part_of(file) == part for name in imports(file)
    }
    assert "laya_jax" in names
    assert not names & {"jax", "flax"}


def test_only_the_kernels_ask_which_backend_it_is():
    others = [file for file in SOURCES if part_of(file) != "kernels"]
    asks = re.compile(r"is_pallas|kernels (==|!=|in) ")
    assert [file.name for file in others if asks.search(file.read_text("utf-8"))] == []


def test_importing_and_predicting_make_a_good_guest(small_folder):
    program = f"""
import csv, importlib.util, os, sys, jax, flax.nnx, jax.experimental.pallas.mosaic_gpu
from jax._src import xla_bridge
settings, environment = dict(jax.config.values), dict(os.environ)
finders, limit = list(sys.meta_path), csv.field_size_limit()
from laya_jax import *
import laya_jax
assert not xla_bridge.backends_are_initialized()
assert dict(os.environ) == environment
agent = laya_jax.load({str(small_folder)!r}, "cpu", cache_dir={str(small_folder / "steps")!r})
agent.predict("a", {{"q": {{"type": "noul", "instructions": "b"}}}})
assert dict(jax.config.values) == settings
assert len(laya_jax.read_dataset("examples/labelled.csv", "examples/questions.json"))
assert (sys.meta_path, csv.field_size_limit()) == (finders, limit)
assert importlib.util.find_spec("laya_jax.hooks") is None
assert not {{"torch", "transformers", "orbax"}} & set(sys.modules)
"""
    finished = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT
    )
    assert finished.returncode == 0, finished.stderr


def test_answering_does_not_wait_for_scipy():
    program = """
import sys, laya_jax
laya_jax.load("demo").predict_batch(["a"] * 50, {"q": {"type": "noul", "instructions": "b"}})
assert not {"scipy.special", "scipy.optimize", "scipy.sparse"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
