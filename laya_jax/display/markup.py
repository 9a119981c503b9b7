"""Documents as Markdown, as LaTeX and as delimited text. Charts are left out."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

from laya_jax.display.blocks import Document, Notes, Table
from laya_jax.display.text import cell_text, printable

_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # After a line break, these would be its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def markdown(document: Document) -> str:
    def text(value: str) -> str:
        return _MARKDOWN_MARKS.sub(r"\\\g<0>", _one_line(value))

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = [f"# {text(document.title)}", text(document.lead)]
    for table in _tables(document):
        header, *rows = (line(map(text, row)) for row in _cells(table))
        rule = line("---" if n < table.labels else "--:" for n in range(len(table.header)))
        parts += [f"## {text(table.title)}", "\n".join([header, rule, *rows])]
    parts += (f"Note: {text(note)}" for note in _notes(document))
    return "\n\n".join(parts) + "\n"


def latex(document: Document) -> str:
    """A fragment to `\\input`, which needs no package."""

    def text(value: str) -> str:
        return _one_line(value).translate(_LATEX)

    parts = [text(document.lead)]
    for table in _tables(document):
        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in _cells(table))
        columns = ("l" * table.labels).ljust(len(table.header), "r")
        lines = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{text(table.title)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows]
        parts.append("\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}"]))
    parts += (f"Note: {text(note)}" for note in _notes(document))
    return "\n\n".join(parts) + "\n"


def delimited(rows: Iterable[Iterable[object]], delimiter: str) -> str:
    out = io.StringIO()
    out.write("\ufeff")  # Without it Excel takes the file for Windows-1252.
    csv.writer(out, delimiter=delimiter).writerows(map(escape_formula, row) for row in rows)
    return out.getvalue()


def escape_formula(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def _tables(document: Document) -> list[Table]:
    return [block for block in document.blocks if isinstance(block, Table)]


def _cells(table: Table) -> Iterator[list[str]]:
    return (list(map(cell_text, row)) for row in (table.header, *table.rows))


def _notes(document: Document) -> list[str]:
    return [line for block in document.blocks if isinstance(block, Notes) for line in block.lines]


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
