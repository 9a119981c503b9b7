"""`Logits`: the model's raw outputs with their labels."""

import dataclasses
import functools
import io
import numbers
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_jax._util.atomic import atomic_file
from laya_jax._util.column import Column, Indices
from laya_jax._util.files import StrPath, expanded
from laya_jax.calibration.file import served_by
from laya_jax.calibration.origin import QuestionKey, Source, Wording, digest_of
from laya_jax.calibration.rules import Predictions, rounded
from laya_jax.datasets.labels import UNLABELLED, LabelSet, is_blank
from laya_jax.errors import (
    ArgumentError,
    DataError,
    brief,
    require_choice,
    require_count,
    require_extra,
    require_share,
    require_type,
)
from laya_jax.logits import archive
from laya_jax.logits.archive import ARRAYS, COLUMNS
from laya_jax.logits.identity import identities, recognised, state_numbers
from laya_jax.logits.labels import (
    Floats,
    Targets,
    checked_logits,
    given_label_fields,
    label_fields,
    logits_of_probabilities,
    refuse_any,
    unnamed_options,
)
from laya_jax.logits.results import saved_fields
from laya_jax.prompt.questions import NO_OPTION, QUESTION_TYPES, Label, QuestionId, QuestionType
from laya_jax.prompt.states import parse_state, plain_scalar

Fields = Mapping[str, Any]

# What pads each array where tables of different widths meet.
_PADDING = {"values": -np.inf, "targets": 0.0, "action": -np.inf, "reordered": -np.inf}
_UNSAVED = ("texts", "features")
# The names of a frame's own columns and of a report's own slices.
_TAKEN = (
    "state text question qid type label answer correct confidence label_probability abstained "
    "prediction_set out_of_scope truncated language tag tags model class set_size"
)


def defaults(count: int, width: int) -> dict[str, Any]:
    """The optional fields of a table that has nothing to say in them."""
    return {
        "wordings": Column.filled(None, count),
        "texts": np.full(count, None, object),
        "features": np.zeros((count, 0), np.float32),
        "columns": {},
        "out_of_scope": np.zeros(count, np.bool_),
        "reordered": np.zeros((count, 0, width), np.float32),
        "orders": Column.filled((), count),
        "given_labels": np.full(count, UNLABELLED, np.intp),
        "given_scores": np.full(count, np.nan),
    }


def from_arrays(values: Any, labels: Any, options: Any, about: Fields) -> dict[str, Any]:
    """`about` holds the other arguments of `Logits.from_logits`."""
    options = named_options(values, labels) if options is None else options
    names = None if options is None else tuple(map(plain_scalar, options))
    values = in_order(values, names)
    values, widths = checked_logits(values, len(names or ()))
    count = len(values)
    if names is not None:
        if not all(isinstance(name, Label) for name in names):
            raise DataError(f"options must be strings, numbers or bools, not {brief(names)}")
        refuse_any(widths != len(names), f"there are {len(names)} option names")

    def column(name: str) -> Column[Any]:
        return _column(about[name], count, name)

    asked = column("question_ids").zip(column("types")).zip(Column.of(widths.tolist()))
    states, tags = about["states"], about["tags"]
    ids = _column(range(count) if states is None else states, count, "states")
    digests = np.zeros(count) if states is None else ids.array(digest_of, np.uint64)
    tag_rows = None if tags is None else [_as_tags(row) for row in tags]
    texts = _texts(about["texts"], count)
    questions = asked.map(lambda item: _key(*item[0], item[1], names))
    own = require_type("columns", about["columns"] or {}, Mapping, '{"source": [...]}')
    return {
        "values": values[:, : widths.max(initial=0)],
        **_label_fields(labels, about["targets"], about["out_of_scope"], questions),
        "action": np.zeros((count, 0), np.float32),
        "state_index": ids.codes,
        "state_digest": identities(texts, digests.astype(np.uint64)),
        "truncated": np.zeros(count, np.bool_),
        "flips": np.full(count, np.nan, np.float32),
        "questions": questions,
        "cuts": Column.filled((), count),
        "languages": column("languages").map(lambda code: code and str(code)),
        "tags": Column.filled((), count) if tags is None else _column(tag_rows, count, "tags"),
        "sources": Column.filled(Source(), count),
        "texts": texts,
        "columns": user_columns({name: _column(own[name], count, name) for name in own}),
    }


def _label_fields(
    labels: Any, targets: Any, out_of_scope: Any, questions: Column[QuestionKey]
) -> dict[str, Any]:
    scope, flags = plain_scalar(out_of_scope), None
    if isinstance(scope, bool) or not isinstance(scope, Label):
        scope, flags = None, _flags(scope, len(questions))
    return given_label_fields(labels, targets, scope, questions, flags)


def _texts(given: Any, count: int) -> NDArray[Any]:
    """Each row's text as the model would read it, or None."""
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    texts = np.full(count, None, object)
    if given is None:
        return texts
    states = [given] * count if is_one else list(given)
    if len(states) != count:
        raise DataError(f"texts has {len(states):,} entries for {count:,} rows")
    for row, state in enumerate(states):
        if isinstance(state, str):
            texts[row] = str(state)
        elif isinstance(state, Mapping | list | tuple):
            texts[row] = parse_state(state, f"texts[{row}]").text
        elif not is_blank(state):
            texts[row] = str(plain_scalar(state))
    return texts


def _flags(given: Any, count: int) -> NDArray[np.bool_]:
    flags = _column(given, count, "out_of_scope")
    if not set(flags.values) <= {True, False, None}:
        raise DataError(
            f"out_of_scope takes one label, or True or False for each row, not {brief(given)}"
        )
    return flags.array(bool, np.bool_)


def named_options(values: Any, labels: Any) -> Sequence[Label] | None:
    """A data frame's columns, if the labels are names."""
    if not (hasattr(values, "columns") and isinstance(labels, Iterable)):
        return None
    return list(values.columns) if any(isinstance(label, str) for label in labels) else None


def in_order(values: Any, options: Sequence[Label] | None) -> Any:
    """A data frame whose columns are the options, put in their order; anything else as it is."""
    columns, wanted = list(getattr(values, "columns", ())), [] if options is None else list(options)
    is_named = bool(columns) and all(isinstance(column, str) for column in columns)
    return values[wanted] if is_named and sorted(columns) == sorted(wanted, key=str) else values


def user_columns(columns: Mapping[Any, Column[Any]]) -> dict[str, Column[Any]]:
    """With values that JSON can hold, and under names that none of ours has."""
    return {
        f"data.{name}" if name in _TAKEN.split() else str(name): column.map(cell)
        for name, column in columns.items()
    }


def take(fields: Fields, rows: Any) -> dict[str, Any]:
    taken = {name: fields[name][rows] for name in (*ARRAYS, *_UNSAVED)}
    taken |= {name: fields[name].take(rows) for name in COLUMNS}
    taken["columns"] = {name: column.take(rows) for name, column in fields["columns"].items()}
    width = max((len(question.options) for question in taken["questions"].values), default=0)
    return taken | {name: taken[name][..., :width] for name in ("values", "targets", "reordered")}


def join(parts: Sequence[Fields]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    if len({part["features"].shape[1] for part in parts}) > 1:
        raise DataError("the tables must all have as many features, or none")
    for name in (*ARRAYS, *_UNSAVED):
        blocks = [part[name] for part in parts]
        shape = tuple(map(max, zip(*(block.shape[1:] for block in blocks), strict=True)))
        joined[name] = np.concatenate(
            [_widened(block, shape, _PADDING.get(name)) for block in blocks]
        )
    joined |= {name: Column.concatenate([part[name] for part in parts]) for name in COLUMNS}
    sizes = [len(part["values"]) for part in parts]
    joined["columns"] = {
        name: Column.concatenate(
            [
                part["columns"].get(name, Column.filled(None, size))
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
        for name in dict.fromkeys(name for part in parts for name in part["columns"])
    }
    offsets = np.cumsum([0, *(part["state_index"].max(initial=-1) + 1 for part in parts[:-1])])
    joined["state_index"] += np.repeat(offsets, sizes)
    return joined


def _shown_in(wording: Wording | None, order: tuple[int, ...]) -> Wording | None:
    return wording and wording._replace(order=order)


def _widened(block: np.ndarray, shape: tuple[int, ...], fill: float | None) -> np.ndarray:
    if block.shape[1:] == shape:
        return block
    missing = [(0, more) for more in (0, *np.subtract(shape, block.shape[1:]).tolist())]
    return np.pad(block, missing, constant_values=fill or 0)


def _key(name: Any, kind: Any, width: int, names: tuple[Any, ...] | None) -> QuestionKey:
    if kind not in QUESTION_TYPES or (kind == "noul" and width != 2):
        raise DataError(
            f"a type is 'choice', 'score', or 'noul' with two options, not {brief(kind)} "
            f"with {width}"
        )
    if not isinstance(name, QuestionId | None):
        raise DataError(f"a question's id is a string or an integer, not {brief(name)}")
    usual = ("false", "true") if kind == "noul" else unnamed_options(width)
    return QuestionKey(name, kind, names or usual)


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


def cell(value: Any) -> Label | None:
    value = plain_scalar(value)
    if value is None or (isinstance(value, numbers.Real) and np.isnan(float(value))):
        return None
    if isinstance(value, float) and value.is_integer():  # As pandas holds integers among blanks.
        return int(value)
    return value if isinstance(value, Label) else str(value)


def kept_cell(value: Any) -> Label | None:
    """A cell of a file's column, whose stray spaces must not make a slice of their own."""
    return None if is_blank(value) else cell(value.strip() if isinstance(value, str) else value)


def _as_tags(tags: Any) -> tuple[str, ...]:
    is_one = isinstance(tags, str) or not isinstance(tags, Iterable)
    return tuple(str(tag) for tag in ([tags] if is_one else tags) if tag is not None)


_ABSENT: Any = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Logits:
    """Raw logits with their labels, one row for each state and question, states outermost.

    Options are in declared order, and no temperature is applied. `logits[i]` is row i without its
    padding, and a slice, mask or list of rows gives a smaller table. The columns read like lists.

    Attributes:
        values: [N, K], padded with -inf so that a softmax ignores the padding.
        targets: [N, K], each row's distribution; or its label as one; or zeros if it has neither.
        action: [N, actions], the action head's logits.
        state_index: The index of each row's state in the input.
        state_digest: A hash of the state's text, or else of its id, or 0 if it has neither.
        truncated: Whether the state was cut.
        flips: The share of other option orders that changed the answer, or NaN if none was tried.
        questions: Each row's `QuestionKey`.
        cuts: What the token budget cut from the question, in words.
        languages: Each row's language, or None.
        tags: Each row's tags.
        sources: The checkpoint that answered, and the calibration that it served.
        wordings: The question's instructions, descriptions and order, or None if they are unknown.
        texts: Each row's text, or None. They are saved only on request.
        columns: The data's own columns that were kept, by name.
        out_of_scope: Whether none of the options fits the text. Such a row has no label.
        reordered: [N, orders, K], the logits from each of `evaluate`'s other option orders.
        orders: Those orders, each as the options that its slots showed.
        given_labels: The label that came beside a row's distribution, or -1. Read `labels`.
        given_scores: The value that came beside a score's, or NaN. Read `target_scores`.
        features: [N, F], for a Flax module that calibrates. They are never saved.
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
    wordings: Column[Wording | None] = _ABSENT
    texts: NDArray[Any] = _ABSENT
    columns: Mapping[str, Column[Any]] = _ABSENT
    out_of_scope: NDArray[np.bool_] = _ABSENT
    reordered: Floats = _ABSENT
    orders: Column[tuple[tuple[int, ...], ...]] = _ABSENT
    given_labels: Indices = _ABSENT
    given_scores: NDArray[np.float64] = _ABSENT
    features: Floats = _ABSENT

    def __post_init__(self) -> None:
        if absent := [name for name, value in vars(self).items() if value is _ABSENT]:
            usual = defaults(*self.values.shape)
            vars(self).update({name: usual[name] for name in absent})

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
        texts: Any = None,
        columns: Mapping[str, Any] | None = None,
        out_of_scope: Any = False,
        targets: Any = None,
    ) -> "Logits":
        """Make a table of any model's logits.

        Args:
            values: An array [N, K], or rows of different lengths. At a row's end, -inf and the -1e4
                of `DecisionModel`'s unused slots are padding.
            labels: For each row, an option's index (-1 for none), its name, or a distribution.
            question_ids, types, languages: One value for all rows, or one for each.
            options: The options' names, if all rows have the same. Labels by name need them,
                unless `values` is a data frame with those names for its columns.
            states: For each row, an id that the rows about one text share. Rows with one id are
                resampled and split together, even if their `texts` differ.
            tags: For each row, the names of the slices that it belongs to.
            texts: Each row's text, by which runs are paired and rows are grouped.
            columns: Columns of your own by name, which reports slice by.
            out_of_scope: The label of the rows that none of the options fits, or for each row
                whether it is one of them.
            targets: For each row, a distribution beside its label, or None. Losses are then
                measured against the distribution, and accuracy against the label.

        Returns:
            The table.

        Raises:
            DataError: If a value is not finite or a label is no option. The message gives the row.

        Example:
            >>> Logits.from_logits([[2.0, 0.0], [0.0, 1.0, 3.0]], labels=[0, 2]).values.shape
            (2, 3)
        """
        about = {"question_ids": question_ids, "types": types, "states": states, "tags": tags}
        about |= {"languages": languages, "texts": texts, "columns": columns}
        about |= {"out_of_scope": out_of_scope, "targets": targets}
        return cls(**from_arrays(values, labels, options, about))

    @classmethod
    def from_probabilities(cls, probabilities: Any, labels: Any = None, **about: Any) -> "Logits":
        """Make a table of any model's probabilities. A zero is taken for a rounded value.

        It becomes a quarter of the least positive probability, or 2.5e-5 if that is less.

        Args:
            probabilities: An array [N, K], or rows of different lengths, that each sum to 1.
            labels, about: As for `from_logits`.

        Returns:
            A table of their logarithms.

        Raises:
            DataError: If a row is no distribution, or as `from_logits` does.
        """
        about = {"options": named_options(probabilities, labels)} | about
        probabilities = in_order(probabilities, about["options"])
        return cls.from_logits(logits_of_probabilities(probabilities), labels, **about)

    @classmethod
    def from_results(
        cls,
        results: Iterable[Mapping[str, Any]],
        labels: Iterable[Any] | None = None,
        *,
        texts: Iterable[Any] | None = None,
        name: str | None = None,
        out_of_scope: Label | None = None,
    ) -> "Logits":
        """Make a table of results such as `predict` gives, from any model.

        Args:
            results: One for each state. Each answer needs its `probabilities`, or its `noul`.
            labels: For each result, a dict of labels by question id, or the label if there is one
                question. By default, any `gold`, `expected` or `label` that the result holds.
            texts: Each result's state, by which runs are paired. By default, any `state` or `text`
                that it holds; without those, runs are paired by position.
            name: What reports call the model.
            out_of_scope: The label of the states that none of the options fits.

        Returns:
            A table of the probabilities' logarithms, with a row for each answer.

        Raises:
            DataError: If an answer is no distribution, or a label no option. It names the result.

        Example:
            >>> results = agent.predict_batch(["My card was stolen."], questions)
            >>> Logits.from_results(results, [{"refund": False}]).labels.tolist()
            [-1, -1, 0]
        """
        if isinstance(results, str | Mapping) or not isinstance(results, Iterable):
            raise DataError(f"give a list of results, not {brief(results)}")
        if name is not None:
            require_type("name", name, str)
        records = ((f"results[{index}]", result) for index, result in enumerate(results))
        label_set = LabelSet("the results", None, out_of_scope, is_strict=False)
        return cls(**saved_fields(records, labels, texts, label_set, name))

    @classmethod
    def concatenate(cls, tables: Iterable["Logits"]) -> "Logits":
        """Join tables.

        Args:
            tables: The tables, in order.

        Returns:
            Their rows in turn. Each table's states are numbered on from those before, except
            that a text which an earlier table has keeps its number, and counts as one example.

        Raises:
            ArgumentError: If there are none.
        """
        parts = [require_type("a table", table, Logits) for table in tables]
        if not parts:
            raise ArgumentError("there are no tables to concatenate")
        fields = join(list(map(vars, parts)))
        owners = np.arange(len(parts)).repeat(list(map(len, parts)))
        fields["state_index"] = recognised(fields["state_digest"], fields["state_index"], owners)
        return cls(**fields)

    @functools.cached_property
    def labels(self) -> Indices:
        """Each row's label as an option's index; or else its most probable target; or -1."""
        if not self.targets.size:
            return np.zeros(0, np.intp)
        is_given = self.given_labels != UNLABELLED
        labels = np.where(is_given, self.given_labels, self.targets.argmax(1))
        return np.where(self.targets.any(1), labels, UNLABELLED)

    @functools.cached_property
    def credit(self) -> Floats:
        """[N, K], how right each option is as an answer.

        It is one-hot on a row's label. A row that has only a distribution has that, and an
        unlabelled row has zeros.
        """
        is_given = self.given_labels != UNLABELLED
        if not is_given.any():
            return self.targets
        one_hot = np.arange(self.targets.shape[1]) == self.labels[:, None]
        return np.where(is_given[:, None], one_hot, self.targets)

    @functools.cached_property
    def target_scores(self) -> NDArray[np.float64]:
        """The level, from 0, that each score's error is measured from.

        It is the row's given value, or else the mean of its target. It is NaN for an unlabelled
        row, and for the other types of question.
        """
        means = self.targets.astype(float) @ np.arange(self.targets.shape[1])
        scores = np.where(np.isnan(self.given_scores), means, self.given_scores)
        is_score = self.questions.array(lambda key: key.type == "score", bool)
        return np.where(is_score & self.targets.any(1), scores, np.nan)

    @functools.cached_property
    def states(self) -> Indices:
        """A number from 0 for each distinct state. Rows about the same text share it."""
        return state_numbers(self.state_digest, self.state_index)

    @functools.cached_property
    def buckets(self) -> Column[str]:
        """Each row's option bucket, which is its type with a range of option counts."""
        return self.questions.map(lambda key: key.bucket)

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """[N, K], as `predict` gave them: with the served calibration, and zeros for padding."""
        return served_predictions(self).probabilities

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
        return Logits(**take(vars(self), rows))

    def where(
        self,
        *,
        question: QuestionId | None = None,
        type: QuestionType | None = None,
        language: str | None = None,
        tag: str | None = None,
        model: str | None = None,
        **columns: Any,
    ) -> "Logits":
        """Select the rows that match everything given.

        Args:
            question: A question's id.
            type: A question type.
            language: A language, spelt as in the data.
            tag: A tag.
            model: A checkpoint's name.
            columns: A value for any of the table's `columns`.

        Returns:
            A table of those rows, which may be empty.

        Raises:
            ArgumentError: If the table has no such column.
        """
        matches = [
            self.questions.array(lambda key: question in (None, key.id), bool),
            self.questions.array(lambda key: type in (None, key.type), bool),
            self.languages.array(lambda code: language in (None, code), bool),
            self.tags.array(lambda tags: tag in (None, *tags), bool),
            self.sources.array(lambda source: model in (None, source.name), bool),
        ]
        for name, wanted in columns.items():
            matches.append(self.columns[require_choice("a column", name, self.columns)].has(wanted))
        return self.take(np.all(matches, 0))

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

    def with_probabilities(self, probabilities: Any) -> "Logits":
        """Give the same rows other probabilities, such as an ensemble's.

        It cannot know where they came from, so no note will say if they were fitted on these rows.

        Args:
            probabilities: A distribution for each row, as for `from_probabilities`.

        Returns:
            A table that pairs with this one, and to which no served calibration is applied.

        Raises:
            DataError: If the shape differs, or a row is no distribution over its options.

        Example:
            >>> blend = logits.with_probabilities((logits.probabilities + logits.probabilities) / 2)
            >>> laya_jax.compare(logits, blend).broken
            0
        """
        values = logits_of_probabilities(probabilities, np.isfinite(self.values))
        return self._with_values(values, sources=self.sources.map(Source.derived))

    def with_labels(
        self, labels: Any, *, out_of_scope: Any = False, targets: Any = None
    ) -> "Logits":
        """Give the rows labels that came later, in place of any that they had.

        Args:
            labels, out_of_scope, targets: As for `from_logits`. A score's label may be its words.

        Returns:
            A table that keeps all else, such as the texts and the calibration that was served.

        Raises:
            DataError: If a label is no option of its row. The message gives the row.

        Example:
            >>> asked = agent.logits(["My card was stolen."], questions)
            >>> asked.with_labels(["cards", 2, False]).labels.tolist()[1:]
            [2, 0]
        """
        named = self.questions.zip(self.wordings).map(
            lambda pair: pair[0]._replace(options=option_names(*pair))
        )
        return dataclasses.replace(self, **_label_fields(labels, targets, out_of_scope, named))

    def with_features(self, features: Any) -> "Logits":
        """Give each row numbers that a Flax module can calibrate by. They follow it in any split.

        Args:
            features: An array [N, F], or [N] for one feature.

        Returns:
            The same rows, with `features`.

        Raises:
            DataError: If there is not one row of finite numbers for each row.

        Example:
            >>> logits.with_features(agent.embed(list(logits.texts))).features.shape[1]
            192
        """
        try:
            array = np.array(features, np.float32)
        except (TypeError, ValueError):
            raise DataError(f"features must be numbers, not {brief(features)}") from None
        if array.ndim not in (1, 2) or len(array) != len(self):
            raise DataError(
                f"give features for each of the {len(self):,} rows, of which a text has one for "
                f"each question, not the shape {array.shape}"
            )
        array = array[:, None] if array.ndim == 1 else array
        refuse_any(~np.isfinite(array).all(1), "features must be finite")
        return dataclasses.replace(self, features=array)

    def arrays(self) -> tuple[Floats, Targets]:
        """Convert to what a loss takes, so that it can be differentiated.

        Returns:
            The logits [N, K] with -1e4 for padding, and their `Targets`. A row with no label has a
            target of zeros, for which every built-in loss but "rlcd" gives zero.

        Example:
            >>> values, targets = logits.arrays()
            >>> loss = lambda t: laya_jax.cross_entropy(values / t, targets).mean()
            >>> bool(jax.numpy.isfinite(jax.grad(loss)(1.0)))
            True
        """
        used = np.isfinite(self.values)
        is_score = self.questions.array(lambda key: key.type == "score", bool)
        values = np.where(used, self.values, np.float32(NO_OPTION))
        return values, Targets(self.targets.copy(), used, is_score)

    def without_labels(self) -> "Logits":
        """Leave out all that is known of the right answers.

        Returns:
            The same rows with no label, distribution or mark of being out of scope.
        """
        unlabelled: Column[Any] = Column.filled(UNLABELLED, len(self))
        return dataclasses.replace(self, **label_fields(unlabelled, self.values.shape[1]))

    def each_order(self) -> list["Logits"]:
        """Separate the option orders that `evaluate(..., option_orders=N)` asked in.

        Returns:
            A table for the order that was given, and one for each of the N others.

        Raises:
            ArgumentError: If no other order was asked, or the rows differ in their number.
        """
        counts = set(map(len, self.orders.values))
        if len(counts) != 1 or not (count := counts.pop()):
            raise ArgumentError("this needs every row to come from one evaluate(option_orders=N)")

        def shown(number: int) -> Column[Wording | None]:
            orders = self.orders.map(lambda orders: orders[number])
            return self.wordings.zip(orders).map(lambda pair: _shown_in(*pair))

        others = (self._with_values(self.reordered[:, n], wordings=shown(n)) for n in range(count))
        return [self._with_values(self.values), *others]

    def average_orders(self) -> "Logits":
        """Average the probabilities of `each_order`, which lessens a bias toward any position.

        An order that a row was asked in more than once counts once.

        Returns:
            A table as from `with_probabilities`.

        Raises:
            ArgumentError: As `each_order` does.
        """
        each = np.stack([table.probabilities for table in self.each_order()], 1)

        def weights(asked: tuple[Wording | None, tuple[tuple[int, ...], ...]]) -> list[float]:
            orders = [asked[0] and asked[0].order, *asked[1]]
            return [1 / orders.count(order) / len(set(orders)) for order in orders]

        shares = self.wordings.zip(self.orders).array(weights)
        return self.with_probabilities(np.einsum("no,nok->nk", shares, each))

    def to_frame(self) -> Any:
        """List the answers, as they were served. This needs pandas.

        Returns:
            A data frame with a row for each: its text, label, answer, confidence and `columns`.

        Example:
            >>> logits.to_frame()["question"].head(3).tolist()
            ['team', 'urgency', 'refund']
        """
        return data_frame(example_columns(self, served_predictions(self)))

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

    def save(self, path: StrPath, *, texts: bool = False) -> None:
        """Write one NumPy .npz archive, which holds no pickle.

        Args:
            path: The file to write, under exactly this name.
            texts: Whether to write the texts too.

        Raises:
            OSError: If it cannot be written. Any older file is then unchanged.
        """
        with atomic_file(path, binary=True) as file:
            archive.write(vars(self), file, texts=texts)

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

    def _with_values(self, values: Floats, **changes: Any) -> "Logits":
        """Without what was known of other option orders, which belongs to the old values."""
        changes |= {"reordered": _ABSENT, "orders": _ABSENT}
        flips = np.full_like(self.flips, np.nan)
        return dataclasses.replace(self, values=values, flips=flips, **changes)


def served_predictions(table: Logits) -> Predictions:
    """Apply to each row the calibration that its checkpoint served."""
    groups = table.sources.groups()
    if len(groups) == 1:
        return served_by(table.sources[0]).apply(table)
    parts = [(rows, served_by(source).apply(table.take(rows))) for source, rows in groups.items()]
    return Predictions.assemble(table.values.shape, parts)


def option_names(key: QuestionKey, wording: Wording | None) -> tuple[Label, ...]:
    return wording.levels if wording and key.type == "score" else key.options


def example_columns(logits: Logits, predictions: Predictions) -> dict[str, Any]:
    """Columns that would say nothing, such as thresholds where there are none, are left out."""
    names = logits.questions.zip(logits.wordings).map(lambda pair: option_names(*pair))
    labels, answers = logits.labels, predictions.answers(logits.questions)
    is_labelled, confidence = labels != UNLABELLED, rounded(predictions.confidence)
    rows = np.arange(len(labels))
    # Where a distribution ties for the top, each of those options is right, whatever their order.
    correct = logits.credit[rows, answers] == logits.credit[rows, labels]
    of_label = predictions.probabilities[rows, labels]

    def named(options: np.ndarray) -> list[Label | None]:
        pairs = zip(names, options.tolist(), strict=True)
        return [None if index == UNLABELLED else own[index] for own, index in pairs]

    columns: dict[str, Any] = {
        "state": logits.state_index,
        "text": logits.texts,
        "question": logits.question_ids,
        "type": logits.types,
        "label": named(labels),
        "answer": named(answers),
        "correct": correct if is_labelled.all() else np.where(is_labelled, correct, np.array(None)),
        "confidence": confidence,
        "label_probability": np.where(is_labelled, of_label, np.nan),
    }
    if np.isfinite(predictions.min_confidence).any():
        columns["abstained"] = confidence < predictions.min_confidence
    if predictions.has_set.any():
        sets = zip(names, predictions.sets, predictions.has_set, strict=True)
        columns["prediction_set"] = [
            list(compress(options, members)) if has_set else None
            for options, members, has_set in sets
        ]
    optional = {
        "out_of_scope": logits.out_of_scope.tolist(),
        "truncated": logits.truncated.tolist(),
        "language": list(logits.languages),
        "tags": list(logits.tags),
        "model": [source.name for source in logits.sources]
        if len(logits.sources.values) > 1
        else [],
    }
    columns |= {name: values for name, values in optional.items() if any(values)}
    return columns | {name: list(column) for name, column in logits.columns.items()}


# A table, its file, or upstream's records.
LabelledRows = Logits | StrPath | Iterable[Sequence[Any]]


def data_frame(columns: Any) -> Any:
    frame = require_extra("pandas", "frames").DataFrame(columns)
    has_blanks = "correct" in frame and frame["correct"].dtype != bool
    return frame.astype({"correct": "boolean"}) if has_blanks else frame
