"""The package as users get it, run from outside the checkout."""

import json
import subprocess
import sys
import venv

import pytest

from tests.support.standins import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_wheel_and_a_git_url(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env/bin"
    arguments = ["predict", "a", "-m", "demo", "-q", ROOT / "examples/questions.json"]
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(scripts / "pip", "install", "--no-compile", source, cwd=tmp_path)
        assert next((tmp_path / "env").glob("lib/*/site-packages/laya_jax/py.typed"))
        result = json.loads(run(scripts / "laya-jax", *arguments, cwd=tmp_path))
        assert list(result["answers"]) == ["team", "urgency", "refund"]
        run(scripts / "pip", "uninstall", "--yes", "laya-jax", cwd=tmp_path)
