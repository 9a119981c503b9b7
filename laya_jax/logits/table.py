"""`Logits`: the model's raw outputs with their labels."""

import dataclasses
import functools
import io
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_jax._util.atomic import atomic_file
from laya_jax._util.files import StrPath, expanded
from laya_jax.errors import (
    ArgumentError,
    DataError,
    brief,
    require_count,
    require_share,
    require_type,
)
from laya_jax.logits import archive, arrays
from laya_jax.logits.arrays import UNLABELLED, Floats
from laya_jax.logits.column import Column, Indices
from laya_jax.logits.origin import QuestionKey, Source, Wording, digest_of
from laya_jax.prompt.questions import QUESTION_TYPES, Label, QuestionId, QuestionType
from laya_jax.prompt.states import plain_scalar

# What pads each array where tables of different widths meet.
_PADDING = {"values": -np.inf, "targets": 0.0, "action": -np.inf}
_UNKNOWN: Column[Wording | None] = Column.of([])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Logits:
    """Raw logits with their labels, one row for each state and question, states outermost.

    Options are in declared order, and no temperature is applied. `logits[i]` is row i without its
    padding, and a slice, mask or list of rows gives a smaller table. The columns read like lists.

    Attributes:
        values: [N, K], padded with -inf so that a softmax ignores the padding.
        targets: [N, K], each row's label as a distribution, or zeros if it has none.
        action: [N, actions], the action head's logits.
        state_index: The index of each row's state in the input.
        state_digest: A hash of the state's text or id, or 0 if it has neither.
        truncated: Whether the state was cut.
        flips: The share of other option orders that changed the answer, or NaN if none was tried.
        questions: Each row's `QuestionKey`.
        cuts: What the token budget cut from the question, in words.
        languages: Each row's language, or None.
        tags: Each row's tags.
        sources: The checkpoint that answered, and the calibration that it served.
        wordings: The question's instructions, descriptions and order, or None if they are unknown.
    """

    values: Floats
    targets: Floats
    action: Floats
    state_index: NDArray[np.int64]
    state_digest: NDArray[np.uint64]
    truncated: NDArray[np.bool_]
    flips: Floats
    questions: Column[QuestionKey]
    cuts: Column[tuple[str, ...]]
    languages: Column[str | None]
    tags: Column[tuple[str, ...]]
    sources: Column[Source]
    wordings: Column[Wording | None] = _UNKNOWN

    def __post_init__(self) -> None:
        if self.wordings is _UNKNOWN:
            object.__setattr__(self, "wordings", Column.filled(None, len(self)))

    @classmethod
    def from_logits(
        cls,
        values: Any,
        labels: Any = None,
        *,
        question_ids: Any = None,
        types: Any = "choice",
        options: Sequence[Label] | None = None,
        states: Any = None,
        languages: Any = None,
        tags: Iterable[Iterable[str]] | None = None,
    ) -> "Logits":
        """Make a table of any model's logits.

        Args:
            values: An array [N, K], or rows of different lengths. At a row's end, -inf and the -1e4
                of `DecisionModel`'s unused slots are padding.
            labels: For each row, an option's index (-1 for none), its name, or a distribution.
            question_ids, types, languages: One value for all rows, or one for each.
            options: The options' names, if all rows have the same. Labels by name need them,
                unless `values` is a data frame with those names for its columns.
            states: For each row, an id that the rows about one text share.
            tags: For each row, the names of the slices that it belongs to.

        Returns:
            The table.

        Raises:
            DataError: If a value is not finite or a label is no option. The message gives the row.

        Example:
            >>> Logits.from_logits([[2.0, 0.0], [0.0, 1.0, 3.0]], labels=[0, 2]).values.shape
            (2, 3)
        """
        options = _options(values, labels) if options is None else options
        names = None if options is None else tuple(map(plain_scalar, options))
        values, widths = arrays.checked_logits(values, len(names or ()))
        count = len(values)
        if names is not None:
            if not all(isinstance(name, Label) for name in names):
                raise DataError(f"options must be strings, numbers or bools, not {brief(names)}")
            arrays.refuse_any(widths != len(names), f"there are {len(names)} option names")

        def key(item: tuple[tuple[Any, Any], int]) -> QuestionKey:
            (name, kind), width = item
            if kind not in QUESTION_TYPES or (kind == "noul" and width != 2):
                raise DataError(
                    f"a type is 'choice', 'score', or 'noul' with two options, not {brief(kind)} "
                    f"with {width}"
                )
            if not isinstance(name, QuestionId | None):
                raise DataError(f"a question's id is a string or an integer, not {brief(name)}")
            usual = ("false", "true") if kind == "noul" else tuple(map(str, range(width)))
            return QuestionKey(name, kind, names or usual)

        asked = _column(question_ids, count, "question_ids").zip(_column(types, count, "types"))
        tag_rows = None if tags is None else [_as_tags(row) for row in tags]
        ids = _column(range(count) if states is None else states, count, "states")
        digests = np.zeros(count) if states is None else ids.array(digest_of, np.uint64)
        return cls(
            values=values[:, : widths.max(initial=0)],
            targets=arrays.checked_targets(labels, widths, names or ()),
            action=np.zeros((count, 0), np.float32),
            state_index=ids.codes,
            state_digest=digests.astype(np.uint64),
            truncated=np.zeros(count, np.bool_),
            flips=np.full(count, np.nan, np.float32),
            questions=asked.zip(Column.of(widths.tolist())).map(key),
            cuts=Column.filled((), count),
            languages=_column(languages, count, "languages").map(lambda code: code and str(code)),
            tags=Column.filled((), count) if tags is None else _column(tag_rows, count, "tags"),
            sources=Column.filled(Source(), count),
        )

    @classmethod
    def from_probabilities(cls, probabilities: Any, labels: Any = None, **about: Any) -> "Logits":
        """Make a table of any model's probabilities. A zero is taken for a rounded value.

        Args:
            probabilities: An array [N, K], or rows of different lengths, that each sum to 1.
            labels, about: As for `from_logits`.

        Returns:
            A table of their logarithms.

        Raises:
            DataError: If a row is no distribution, or as `from_logits` does.
        """
        about = {"options": _options(probabilities, labels)} | about
        return cls.from_logits(arrays.logits_of_probabilities(probabilities), labels, **about)

    @classmethod
    def concatenate(cls, tables: Iterable["Logits"]) -> "Logits":
        """Join tables.

        Args:
            tables: The tables, in order.

        Returns:
            Their rows in turn. Each table's states are numbered on from those before.

        Raises:
            ArgumentError: If there are none.
        """
        parts = [require_type("a table", table, Logits) for table in tables]
        if not parts:
            raise ArgumentError("there are no tables to concatenate")
        fields: dict[str, Any] = {}
        for name, fill in _PADDING.items():
            blocks = [getattr(part, name) for part in parts]
            width = max(block.shape[1] for block in blocks)
            fields[name] = np.concatenate(
                [np.pad(b, [(0, 0), (0, width - b.shape[1])], constant_values=fill) for b in blocks]
            )
        for name in set(archive.ARRAYS) - _PADDING.keys():
            fields[name] = np.concatenate([getattr(part, name) for part in parts])
        for name in archive.COLUMNS:
            fields[name] = Column.concatenate([getattr(part, name) for part in parts])
        offsets = np.cumsum([0, *(part.state_index.max(initial=-1) + 1 for part in parts[:-1])])
        fields["state_index"] += np.repeat(offsets, [len(part) for part in parts])
        return cls(**fields)

    @functools.cached_property
    def labels(self) -> Indices:
        """Each row's most probable target, as an option's index; -1 where there is none."""
        if not self.targets.size:
            return np.zeros(0, np.intp)
        return np.where(self.targets.any(1), self.targets.argmax(1), UNLABELLED)

    @functools.cached_property
    def states(self) -> Indices:
        """A number from 0 for each distinct state. Rows about the same text share it."""
        known = self.state_digest != 0
        keys = np.where(known, self.state_digest, self.state_index.astype(np.uint64))
        return np.unique(keys, return_inverse=True)[1]

    @functools.cached_property
    def buckets(self) -> Column[str]:
        """Each row's option bucket, which is its type with a range of option counts."""
        return self.questions.map(lambda key: key.bucket)

    @property
    def question_ids(self) -> tuple[QuestionId | None, ...]:
        """Each row's question id."""
        return tuple(question.id for question in self.questions)

    @property
    def types(self) -> tuple[QuestionType, ...]:
        """Each row's question type."""
        return tuple(question.type for question in self.questions)

    @property
    def options(self) -> tuple[tuple[Label, ...], ...]:
        """Each row's option labels."""
        return tuple(question.options for question in self.questions)

    def take(self, rows: Any) -> "Logits":
        """Select rows.

        Args:
            rows: A slice, a boolean mask or a list of indices.

        Returns:
            A table of those rows.

        Raises:
            IndexError: If an index is out of range.
        """
        fields = {name: getattr(self, name)[rows] for name in archive.ARRAYS}
        fields |= {name: getattr(self, name).take(rows) for name in archive.COLUMNS}
        width = max((len(question.options) for question in fields["questions"].values), default=0)
        fields |= {name: fields[name][:, :width] for name in ("values", "targets")}
        return Logits(**fields)

    def where(
        self,
        *,
        question: QuestionId | None = None,
        type: QuestionType | None = None,
        language: str | None = None,
        tag: str | None = None,
        model: str | None = None,
    ) -> "Logits":
        """Select the rows that match everything given.

        Args:
            question: A question's id.
            type: A question type.
            language: A language, spelt as in the data.
            tag: A tag.
            model: A checkpoint's name.

        Returns:
            A table of those rows, which may be empty.
        """
        return self.take(
            self.questions.array(lambda key: question in (None, key.id), bool)
            & self.questions.array(lambda key: type in (None, key.type), bool)
            & self.languages.array(lambda code: language in (None, code), bool)
            & self.tags.array(lambda tags: tag in (None, *tags), bool)
            & self.sources.array(lambda source: model in (None, source.name), bool)
        )

    def split(self, share: float = 0.5, *, seed: int = 0) -> tuple["Logits", "Logits"]:
        """Split at random by text, so that no text has rows on both sides.

        Args:
            share: The fraction of texts that go to the first table.
            seed: Fixes the draw.

        Returns:
            Two tables, each in the original order.

        Raises:
            ArgumentError: If `share` is not between 0 and 1.

        Example:
            >>> train, test = logits.split(0.8)
            >>> len(train) + len(test) == len(logits)
            True
        """
        count = self.states.max(initial=-1) + 1
        ranks = np.random.default_rng(require_count("seed", seed, 0)).permutation(count)
        chosen = ranks[self.states] < round(require_share("share", share) * count)
        return self.take(chosen), self.take(~chosen)

    def records(self) -> list[tuple[int, Floats, Floats]]:
        """Convert the labelled rows to upstream's calibration records.

        Returns:
            A (type id, logits, target) for each row.
        """
        return [
            (QUESTION_TYPES.index(key.type), self[row], self.targets[row, : len(key.options)])
            for row, key in enumerate(self.questions)
            if self.labels[row] != UNLABELLED
        ]

    def save(self, path: StrPath) -> None:
        """Write one NumPy .npz archive, which holds no text and no pickle.

        Args:
            path: The file to write, under exactly this name.

        Raises:
            OSError: If it cannot be written. Any older file is then unchanged.
        """
        with atomic_file(path, binary=True) as file:
            archive.write(vars(self), file)

    @classmethod
    def load(cls, path: StrPath) -> "Logits":
        """Read a table that `save` wrote.

        Args:
            path: The file.

        Returns:
            The table.

        Raises:
            DataError: If the file is damaged, of another kind, or of a newer version.
        """
        with expanded(path).open("rb") as file:
            seekable = file if file.seekable() else io.BytesIO(file.read())
            return cls(**archive.read(seekable, str(path)))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, numbers.Integral):
            return self.values[int(rows), : len(self.questions[int(rows)].options)]
        return self.take(rows)

    def __repr__(self) -> str:
        ids = list(dict.fromkeys(question.id for question in self.questions.values))
        return f"Logits({len(self)} rows, questions={brief(ids)})"


def _options(values: Any, labels: Any) -> Sequence[Label] | None:
    return list(values.columns) if hasattr(values, "columns") and arrays.has_names(labels) else None


def _column(value: Any, count: int, name: str) -> Column[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return Column.filled(plain_scalar(value), count)
    try:
        column = Column.of(np.asarray(value).tolist() if hasattr(value, "__array__") else value)
    except TypeError:
        raise DataError(f"{name} must hold strings or numbers, not {brief(value)}") from None
    if len(column) != count:
        raise DataError(f"{name} has {len(column):,} entries for {count:,} rows")
    return column if name == "states" else column.map(plain_scalar)


def _as_tags(tags: Any) -> tuple[str, ...]:
    is_one = isinstance(tags, str) or not isinstance(tags, Iterable)
    return tuple(str(tag) for tag in ([tags] if is_one else tags) if tag is not None)
