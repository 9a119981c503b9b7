import sys

import pytest

from laya_jax.cli import app


@pytest.fixture
def run(monkeypatch, capsys, tmp_path_factory):
    """Runs the command in this process, and returns its exit code, output and messages."""

    def command(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["laya-jax", *map(str, arguments)])
        piped = tmp_path_factory.mktemp("stdin") / "piped"
        piped.write_bytes(stdin)
        with piped.open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            with pytest.raises(SystemExit) as caught:
                app.run()
        return caught.value.code, *capsys.readouterr()

    return command
