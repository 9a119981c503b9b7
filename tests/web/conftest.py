import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import laya_jax
from tests.support.standins import ROOT
from tests.support.web import Driver, program, serving

STATIC = ROOT / "laya_jax/exports/web"
PLAYWRIGHT = "playwright-core@1.66.1"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with the libraries that an export asks for, in which the exports lie."""
    folder = tmp_path_factory.mktemp("site")
    for file in (STATIC / "package.json", STATIC / "server.js"):
        shutil.copy(file, folder)
    for file in Path(__file__).parent.glob("*.mjs"):
        shutil.copy(file, folder)
    import_map = re.search(
        r'<script type="importmap">.*?</script>', (STATIC / "index.html").read_text("utf-8"), re.S
    )
    (folder / "blank.html").write_text(f"<!doctype html>{import_map[0]}")
    flags = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([program("npm"), "install", *flags, PLAYWRIGHT], cwd=folder, check=True)
    yield folder
    shutil.rmtree(folder / "node_modules")


@pytest.fixture(scope="session")
def driver(site):
    command, pipes = [program("node"), site / "driver.mjs"], [subprocess.PIPE] * 2
    with (
        serving(site) as url,
        subprocess.Popen(command, stdin=pipes[0], stdout=pipes[1], encoding="utf-8") as process,
    ):
        yield Driver(process, site, url)


@pytest.fixture(scope="session")
def sources(agents):
    """The agent for "demo" or a stand-in's variant."""
    demo = functools.cache(lambda: laya_jax.load("demo", dtype="float32"))
    return lambda name: demo() if name == "demo" else agents(name)


@pytest.fixture(scope="session")
def exports(site, sources):
    """A function from a model's name to its export's folder, which tests must not change."""

    @functools.cache
    def folder(name, dtype):
        out = site / f"{name}-{dtype}"
        laya_jax.export(sources(name), out, "web", dtype, check=["A short check."])
        (out / "node_modules").symlink_to(site / "node_modules")
        return out

    return lambda name="demo", dtype="float32": folder(name, dtype)


@pytest.fixture
def copy_of(site, exports):
    """Like `exports`, for a folder that the test may change."""

    def copy(*name):
        folder = Path(tempfile.mkdtemp(dir=site))
        return shutil.copytree(exports(*name), folder, symlinks=True, dirs_exist_ok=True)

    return copy
