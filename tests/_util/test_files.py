import pytest

from laya_jax import DataError
from laya_jax._util import atomic, files

TEXT = "café “ok” €5\r\nsecond\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings(tmp_path, encoding):
    (tmp_path / "a").write_bytes(TEXT.encode(encoding))
    assert list(files.read_lines(tmp_path / "a")) == ["café “ok” €5\r\n", "second\n"]


@pytest.mark.parametrize("ending", [b"\xe9", b"\xe9\n"])
def test_a_windows_letter_late_in_a_long_file(tmp_path, ending):
    (tmp_path / "a").write_bytes(b"plain\n" * 300_000 + b"caf" + ending)
    assert list(files.read_lines(tmp_path / "a"))[-1].strip() == "café"


def test_damaged_utf8_is_refused_with_its_line_and_not_read_as_mojibake(tmp_path):
    (tmp_path / "a").write_bytes("Größe für später\nok\n".encode() + b"bad \xff\n")
    with pytest.raises(DataError, match="line 3: not valid utf-8"):
        list(files.read_lines(tmp_path / "a"))


def test_another_code_page_is_not_taken_for_windows_1252(tmp_path):
    (tmp_path / "a").write_bytes("id,text\n1,Большое спасибо\n".encode("cp1251"))
    with pytest.raises(DataError, match="save the file as UTF-8"):
        list(files.read_lines(tmp_path / "a"))


def test_a_spreadsheet_is_named_as_one(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"PK\x03\x04" + bytes(40))
    with pytest.raises(DataError, match="spreadsheet"):
        list(files.read_lines(tmp_path / "a.csv"))


def test_the_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARS", 10)
    (tmp_path / "a").write_text("x" * 10 + "\r\n" + "x" * 11 + "\n")
    with pytest.raises(DataError, match="line 2: over 10"):
        list(files.read_lines(tmp_path / "a"))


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
