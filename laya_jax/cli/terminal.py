"""Messages and progress on standard error."""

import re

from rich import progress
from rich.console import Console
from rich.text import Text

# Control codes, lone surrogates, and the marks that reverse the direction of what follows.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")

stderr = Console(stderr=True, highlight=False, soft_wrap=True)


def printable(text: object) -> str:
    """Text that a terminal shows and does not obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(level: str, message: object, style: str = "bold") -> None:
    stderr.print(Text.assemble((f"{level}: ", style), printable(message)))


def progress_bar(*, wanted: bool) -> progress.Progress:
    """Shown on a terminal only, and wiped when done."""
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and stderr.is_terminal),
    )
