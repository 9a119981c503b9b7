import pytest

from laya_jax import DataError
from laya_jax._util import atomic, files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n"b" 2}', "line 3, column 5"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ("[" * 10**6, "too deeply"),
    ],
    ids=["syntax", "repeat", "depth"],
)
def test_bad_json(text, message):
    with pytest.raises(DataError, match=message):
        files.parse_json(text, "file")


def test_a_tilde_means_home_unless_it_begins_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.json").write_text("7")
    assert files.read_json("~/a.json") == 7
    monkeypatch.chdir(tmp_path)
    atomic.write_json("~draft.json", 8)
    assert files.read_json("~draft.json") == files.read_json(tmp_path / "~draft.json") == 8


@pytest.mark.parametrize(
    ("version", "message"), [(3, "upgrade"), (None, "damaged"), ("2", "damaged"), (0, "damaged")]
)
def test_only_a_newer_version_calls_for_an_upgrade(version, message):
    with pytest.raises(DataError, match=message):
        files.require_format({"format": "x", "version": version}, "x", 2, "file")
