"""The forms that `predict` writes results in: JSON Lines, CSV and a table for people."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from laya_jax.datasets.inputs import Input
from laya_jax.display.text import printable
from laya_jax.prompt.states import parse_state, to_json
from laya_jax.results import Answer, Result

Answered = Iterable[tuple[Input, Result]]

_PAGE_STATES = 20
_SHOWN_CHARS = 200


def write_json_lines(answered: Answered, out: IO[str]) -> None:
    escape = out.isatty()
    for (_, kept), result in answered:
        out.write(
            json.dumps({**result, "kept": kept} if kept else result, ensure_ascii=escape) + "\n"
        )
        out.flush()


def write_csv(answered: Answered, out: IO[str], delimiter: str) -> None:
    out.write("\ufeff")  # Without it Excel takes the file for Windows-1252.
    # With the default ending, the writer quotes a cell that holds either kind of line break.
    writer = csv.writer(out, delimiter=delimiter)
    for index, ((state, kept), result) in enumerate(answered):
        cells: list[tuple[Any, Any]] = [("row", index + 1)]
        cells += [(name, _cell(value)) for name, value in kept.items()]
        cells.append(("text", parse_state(state).text))
        for name, answer in result["answers"].items():
            cells += [(name, _value(answer)), (f"{name}_confidence", answer["answer_confidence"])]
            if "abstention" in answer:
                cells.append((f"{name}_abstention", answer["abstention"]))
            if "prediction_set" in answer:
                cells.append((f"{name}_set", " | ".join(map(str, answer["prediction_set"]))))
        cells.append(("truncated", result["usage"]["truncated"]))
        if index == 0:
            writer.writerow(_inert(title) for title, _ in cells)
        writer.writerow(_inert(value) for _, value in cells)


def tables(answered: Answered, width: int) -> Iterator[Table]:
    """Pages that join into one table, so that the first shows before the last is known."""
    answered = iter(answered)
    numbers = itertools.count(1)
    for page_number in itertools.count():
        page = list(itertools.islice(answered, _PAGE_STATES))
        if not page:
            return
        table = _empty_table(page[0][1], width, with_header=page_number == 0)
        for (state, _), result in page:
            text = " ".join(parse_state(state).text[:_SHOWN_CHARS].split())
            cut = "(cut) " * result["usage"]["truncated"]
            lead = [Text(str(next(numbers))), Text.assemble((cut, "yellow"), printable(text))]
            for name, answer in result["answers"].items():
                unsure = answer.get("low_confidence", False)
                confidence = f"{'abstains ' * unsure}{answer['answer_confidence']:.0%}"
                style = "yellow" if unsure else ""
                shown = Text(printable(_in_words(answer)), "bold")
                table.add_row(*lead, Text(printable(name)), shown, Text(confidence, style))
                lead = [Text(), Text()]
        yield table


def _empty_table(result: Result, width: int, *, with_header: bool) -> Table:
    """Column widths follow from the questions alone, so that every page has the same."""
    answers = result["answers"]
    question = min(width // 5, max(8, *(cell_len(str(name)) for name in answers)))
    answer = min(width // 4, max(6, *map(_widest, answers.values())))
    table = Table(box=box.SIMPLE_HEAD, show_header=with_header, show_edge=False, pad_edge=False)
    text = max(10, min(80, width - question - answer - 29))
    table.add_column("#", width=5, justify="right", style="dim")
    table.add_column("text", width=text, no_wrap=True)
    table.add_column("question", width=question, overflow="fold")
    table.add_column("answer", width=answer, overflow="fold")
    table.add_column("confidence", width=12, justify="right")
    return table


def _widest(answer: Answer) -> int:
    if answer["type"] == "score":
        return 8 + max(map(cell_len, answer["legend"].values()))
    if answer["type"] == "choice":
        return max(cell_len(str(label)) for label in answer["probabilities"])
    return len("yes")


def _cell(value: object) -> object:
    return to_json(value) if isinstance(value, dict | list) else value


def _value(answer: Answer) -> object:
    if answer["type"] == "choice":
        return answer["choice"]
    return answer["score"] if answer["type"] == "score" else answer["noul"]


def _in_words(answer: Answer) -> str:
    if answer["type"] == "noul":
        return "yes" if answer["noul"] >= 0.5 else "no"
    if answer["type"] == "score":
        return f"{answer['score']:.2f} ({answer['legend'][str(round(answer['score']))]})"
    return str(answer["choice"])


def _inert(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
