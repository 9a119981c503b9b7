"""`read_dataset`: labelled data, of which every label is checked before any is used."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from laya_jax._util.files import StrPath
from laya_jax.datasets.columns import (
    TEXT,
    ColumnRoles,
    Field,
    NoLabelError,
    chosen_field,
    find_roles,
    is_blank,
    is_list,
)
from laya_jax.datasets.files import Records, Wanted
from laya_jax.datasets.inputs import read_questions
from laya_jax.datasets.labels import (
    MARKED,
    OUT_OF_SCOPE,
    SEVERAL_LABELS,
    UNLABELLED,
    BadLabels,
    LabelSet,
    Target,
    classes_of,
    doubts_about,
    is_unlabelled_mark,
    separate_labels,
)
from laya_jax.datasets.options import DataOptions, takes_data_options
from laya_jax.datasets.questions import Exam, OwnQuestions, QuestionSet, refuse_an_exam
from laya_jax.datasets.readers import Data, name_of, open_records
from laya_jax.errors import (
    ArgumentError,
    DataError,
    DataWarning,
    LayaError,
    argument,
    brief,
    located,
    warn,
)
from laya_jax.prompt.prompts import HeadMaxLen
from laya_jax.prompt.questions import Label, Question, Questions, parse_questions
from laya_jax.prompt.rows import QUESTIONS_AT_ONCE, PreparedQuestions, RowBuilder
from laya_jax.prompt.states import State, parse_state, plain_scalar


class Example(NamedTuple):
    state: State
    questions: tuple[Question, ...]  # Only those that have a label.
    targets: tuple[Target, ...]
    language: str | None
    tags: tuple[str, ...]
    model: str | None  # For a router.
    location: str
    kept: tuple[Any, ...] = ()  # A value for each of the dataset's `columns`.


@dataclasses.dataclass(frozen=True, repr=False)
class Dataset:
    """Labelled data that have been checked, from `read_dataset`.

    Attributes:
        name: The file's name, or "the data".
        examples: One item for each text. The items' form may change.
        questions: The questions that all rows share, as `predict` takes them, or None.
        notes: What the reader had to interpret.
        columns: The names of the data's own columns that were kept.
    """

    name: str
    examples: Sequence[Example]
    questions: Questions | None
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} examples)"


class ExampleDigest:
    """Tells one job from another, so that only the same job resumes."""

    def __init__(self, examples: Sequence[Example], *settings: object) -> None:
        self._examples, self._done = examples, 0
        self._hash = hashlib.blake2b(repr(settings).encode(), digest_size=12)
        self._numbers: dict[int, int] = {}

    def advance(self, stop: int) -> None:
        """Take in the examples before `stop` now, so that less is left for `finish`."""
        update, numbers = self._hash.update, self._numbers
        examples = self._examples[self._done : stop]
        for state, questions, targets, language, tags, model, _, _ in examples:
            if id(questions) not in numbers:
                asked = [
                    (q.id, q.type, q.instructions, q.labels, q.options, q.order) for q in questions
                ]
                update(ascii(asked).encode())
                numbers[id(questions)] = len(numbers)
            about = f"{numbers[id(questions)]}{targets}{language}{tags}{model}{state.keeps_end}"
            update(f"{about}{len(state.text)}:{state.text}".encode(errors="surrogatepass"))
        self._done = max(self._done, stop)

    def finish(self) -> str:
        self.advance(len(self._examples))
        return self._hash.hexdigest()


def digest_examples(examples: Sequence[Example]) -> str:
    """Digest what training reads, which is a row's distribution and not the label beside it.

    Saved training states hold this digest, so the same examples must always give the same one.
    """

    def bare(target: Target) -> Target:
        return target if isinstance(target, int) else tuple(target)

    trained = [example._replace(targets=tuple(map(bare, example.targets))) for example in examples]
    return ExampleDigest(trained).finish()


def prepare_examples(
    builder: RowBuilder,
    examples: Sequence[Example],
    max_len: int | None = None,
    head_max_len: HeadMaxLen = None,
    asked: Sequence[tuple[Question, ...]] | None = None,
) -> list[PreparedQuestions]:
    """Tokenise all questions first, so that one which cannot fit is refused before any row runs.

    `asked` has questions for each example, which take the place of its own.
    """
    asked = [example.questions for example in examples] if asked is None else asked
    known = {}  # Examples share their tuple of questions wherever they can.
    for index, (example, questions) in enumerate(zip(examples, asked, strict=True)):
        if index % QUESTIONS_AT_ONCE == 0:
            builder.look_ahead(asked[index : index + QUESTIONS_AT_ONCE])
        if id(questions) not in known:
            with located(example.location):
                known[id(questions)] = builder.tokenise(questions, max_len, head_max_len)
    return list(map(known.__getitem__, map(id, asked)))


def questions_of(examples: Sequence[Example]) -> list[Question]:
    """Those that many examples share come once."""
    asked = {id(example.questions): example.questions for example in examples}
    return [question for questions in asked.values() for question in questions]


LABEL_QUESTION, LABEL_INSTRUCTIONS = "label", "Which label fits the text best?"
A_DATASET = "a Dataset, which is already read; give such arguments to read_dataset"
_UNACCEPTED = ("reject", "ignore")  # In an annotation tool's export, beside the label on offer.
_SEPARATE = "(labels)"  # The field that a label from another file is put in.
_COLUMN_OPTIONS = ("text_column", "options_column", "skip_unlabelled", "keep")


@takes_data_options
def read_dataset(
    data: Dataset | Data, questions: Questions | StrPath | None = None, **reading: Any
) -> Dataset:
    """Read labelled data, and check every label.

    `evaluate`, `train` and `read_logits` take the same keyword arguments.

    A table is read as RFC 4180 says. Its header is the first of 30 rows that names the text's
    column. Titles above it and repeats of it are skipped, and a later header in another order is
    followed. A workbook's formula gives its saved value. A `ClassLabel` column is read by its
    names. JSON Lines may have blank lines and `#` comments. Where two columns could be the text, it
    asks which, unless one is `text` and none is `state`.

    A boolean label is never a position: it names the option "yes" or "true". Numbers are refused
    without `count_from` if none is 0, if the options are "yes" and "no" in that order, or if only
    some of them name an option. Upstream's form counts from 0 by default. Where a score's levels
    are themselves numbers, a label that is a level's text means that level, unless all the labels
    can be positions and one is no level; a warning says which was read.

    A blank among a row's other labels leaves that question out. A row with an `answer` of reject
    or ignore, as annotation tools write, has no label. An exam's options may be a list, a dict by
    letter, `{"label": [...], "text": [...]}` or a list of such pairs.

    Args:
        data: A file; a pandas, Polars, Arrow or Hugging Face table; or an iterable of dicts.
        questions: For rows that bring none: a dict, or a JSON file. Each question's labels are in
            the column of its name. Without it, the label column becomes one choice question.
        reading: The fields of `DataOptions`.

    Returns:
        The examples, for `evaluate` or `train`.

    Raises:
        DataError: If a column is missing, a row is bad, or the labels could mean two things. The
            message gives the line, and for labels, every kind of bad one.
        ArgumentError: If an argument does not apply to these data.
        MissingExtraError: If the format needs a package that is not installed.

    Example:
        >>> rows = [{"text": "Great!", "label": "good"}, {"text": "Awful.", "label": "bad"}]
        >>> laya_jax.read_dataset(rows).questions["label"]["criteria"]
        ['bad', 'good']
    """
    return read_labelled(data, questions, DataOptions.of(reading))


def read_labelled(
    data: Dataset | Data,
    questions: Questions | StrPath | None,
    options: DataOptions,
    *,
    fallback: Questions | StrPath | None = None,
    used: set[str] | None = None,
) -> Dataset:
    """`read_dataset`, with its options as one record.

    Args:
        fallback: Stands in for `questions`, but need not be used.
        used: For a caller that reads several files with these options. It gathers those that
            apply, and the caller refuses the rest.
    """
    applied = set() if used is None else used
    if isinstance(data, Dataset):
        _require_own(data, questions)
        if used is None:
            options.refuse_unused((), A_DATASET)
        return data
    reader = _Reader(name_of(data), questions, fallback, options)
    reader.read(_records(data, options, applied))
    dataset = reader.dataset()
    applied.update(_COLUMN_OPTIONS)
    if reader.labels.uses_count_from:
        applied.add("count_from")
    is_outside = OUT_OF_SCOPE in reader.labels.targets
    if is_outside:
        applied.add("out_of_scope")
    if set(reader.labels.targets) == {UNLABELLED, OUT_OF_SCOPE}:
        raise DataError(f"in {dataset.name}, every row is labelled {brief(options.out_of_scope)}")
    if used is None:
        reader.labels.require_some_outside(is_outside)
        options.refuse_unused(applied, dataset.name)
    for note in dataset.notes:
        warn(f"{dataset.name}: {note}", DataWarning)
    return dataset


def _require_own(dataset: Dataset, questions: Questions | StrPath | None) -> None:
    if questions is None:
        return
    given = parse_questions(_loaded(questions))
    if dataset.questions is None or given != parse_questions(dataset.questions):
        raise ArgumentError(
            "a Dataset has its labels for the questions that it was read with; give other "
            "questions to read_dataset, or other wordings to evaluate as variants="
        )


def _loaded(questions: Questions | StrPath) -> Questions:
    return read_questions(questions) if isinstance(questions, str | os.PathLike) else questions


def _records(data: Data, options: DataOptions, used: set[str]) -> Records:
    """The records, each with its label if that is given apart."""
    texts = options.columns("text_column")
    if options.labels is None:
        used.add("label_column")
        yield from open_records(data, options, Wanted(TEXT, texts), used)
        return
    labels = separate_labels(options, used)
    wanted = Wanted(TEXT, texts, needs_fields=False, keeps_blank_lines=True)
    records = list(open_records(data, options, wanted, used))
    if len(records) != len(labels):
        raise DataError(
            f"{name_of(data)} has {len(records):,} rows, and {argument('labels')} gives "
            f"{len(labels):,} labels"
        )
    for (location, record), label in zip(records, labels, strict=True):
        fields = record if isinstance(record, Mapping) else {"state": record}
        yield location, {**fields, _SEPARATE: label}


class _Reader:
    """Takes each record's text at once, and its labels' targets once all the labels are known."""

    def __init__(self, name: str, questions: Any, fallback: Any, options: DataOptions) -> None:
        self._name, self._skips = name, options.skip_unlabelled
        self._texts, self._keep = options.columns("text_column"), options.columns("keep")
        self._keep = tuple(dict.fromkeys(self._keep))
        self._label_column = options.label_column if options.labels is None else _SEPARATE
        self._own, self._shared = OwnQuestions(self._texts), None
        if columns := options.columns("options_column"):
            self._own, questions = Exam(columns, questions), None
        elif (given := fallback if questions is None else questions) is not None:
            self._shared = QuestionSet(_loaded(given))
        self._must_ask = questions is not None
        self.labels = LabelSet(name, options.count_from, options.out_of_scope, is_strict=True)
        self._bad = BadLabels(name)
        self._roles: dict[tuple[Any, ...], tuple[ColumnRoles, list[Field]]] = {}
        self._warnings: dict[str, None] = {}
        self._no_label: NoLabelError | None = None  # From a record that was skipped for it.
        self._count = 0
        # For each row: its questions, its labels' codes, its place, its text and all the rest.
        self._asked: list[QuestionSet | None] = []
        self._codes: list[tuple[int, ...]] = []
        self._locations: list[str] = []
        self._states: list[State] = []
        self._rests: list[tuple[Any, ...]] = []
        # Rows share equal tuples, since making many would bring on a full garbage collection.
        self._shared_tuple = functools.cache(lambda values: values)
        # For the rows that have no questions: where each is, its label, and the cell after that.
        self._unasked: list[int] = []
        self._classes: list[Any] = []
        self._following: list[Any] = []
        self._first_unasked: Mapping[Any, Any] = {}  # Its fields beside the text.

    def read(self, records: Records) -> None:
        for location, record in records:
            self._count += 1
            if not isinstance(record, (dict, Mapping)):
                raise DataError(
                    f"{location}: expected an object with a text and a label: {brief(record)}"
                )
            self._add(record, location)
            if self.labels.is_hopeless:
                break

    def dataset(self) -> Dataset:
        if self._unasked:
            self._ask_for_the_label()
        self.labels.settle()
        examples, blanks = self._examples()
        self._bad.refuse_any()
        self.labels.refuse_doubts()
        if not examples:
            which = "labelled examples" if self._count else "examples"
            raise self._no_label or DataError(f"{self._name} holds no {which}")
        in_use = list(dict.fromkeys(asked for asked in self._asked if asked))
        if self._shared and self._must_ask:
            self._require_in_use(self._shared, in_use)
        notes = tuple(self._notes(examples, in_use, blanks))
        shared = in_use[0].given if len(in_use) == 1 else None
        return Dataset(self._name, examples, shared, notes, tuple(map(str, self._keep)))

    def _add(self, record: Mapping[Any, Any], location: str) -> None:
        asked = self._own.of(record, location) or self._shared
        shape = (*record, asked and asked.title, asked and asked.ids)
        if shape not in self._roles:
            try:
                self._roles[shape] = self._find_roles(list(record), asked, location)
            except NoLabelError as error:
                if not self._skips:
                    raise
                self._no_label = self._no_label or error
                return None
        roles, kept = self._roles[shape]
        labels = roles.labels(record, location)
        if "answer" in record and self._is_turned_down(record, roles):
            return self._leave_out(location, "its label was not accepted, as its 'answer' says")

        if asked is None:
            codes: tuple[int, ...] = ()
            if not self._takes_class(labels[0], record, roles, location):
                return None
        else:
            is_keyed = itertools.repeat(roles.is_keyed)
            codes = tuple(map(self.labels.code, asked.readers, labels, is_keyed))
            # A blank beside other labels only means that this question was not asked.
            if MARKED in codes and not self._skips:
                return self._leave_out(location, "-1 or - means no label")
            if not codes or max(codes) <= MARKED:
                return self._leave_out(location, "no label")
        self._asked.append(asked)
        self._codes.append(self._shared_tuple(codes))
        self._locations.append(location)
        self._states.append(_state(roles.text.state(record, location), location))
        rest = (
            _name(record[roles.language]) if roles.language else None,
            _tags(record[roles.tags]) if roles.tags else (),
            _name(record.get("model")) if "questions" in record else None,
            tuple(_kept(field.of(record, location)) for field in kept) if kept else (),
        )
        self._rests.append(rest if kept else self._shared_tuple(rest))
        return None

    def _find_roles(
        self, titles: list[Any], asked: QuestionSet | None, location: str
    ) -> tuple[ColumnRoles, list[Field]]:
        ids, asked_in = (asked.ids, asked.title) if asked else ((), None)
        roles = find_roles(titles, ids, asked_in, self._texts, self._label_column, location)
        if roles.text.warning:
            self._warnings[roles.text.warning] = None
        return roles, [chosen_field(titles, name, "keep", location) for name in self._keep]

    def _is_turned_down(self, record: Mapping[Any, Any], roles: ColumnRoles) -> bool:
        """Whether an annotator refused the label, in a column that the user did not name."""
        answer = record["answer"]
        if not (isinstance(answer, str) and answer in _UNACCEPTED):
            return False
        if Field("answer") in (roles.label, *roles.by_question.values(), *roles.text.fields):
            return False
        if self._label_column is not None:
            note = "rows whose 'answer' is reject or ignore count as labelled; remove them"
            self._warnings[note] = None
        return self._label_column is None

    def _leave_out(self, location: str, problem: str) -> None:
        if not self._skips:
            flag = argument("skip_unlabelled", True)
            self._bad.add(location, f"{problem}; to leave out such rows, pass {flag}")

    def _takes_class(
        self, label: Any, record: Mapping[Any, Any], roles: ColumnRoles, location: str
    ) -> bool:
        """Keep a label for the question that the labels will make, unless it is none or bad."""
        label = plain_scalar(label)
        is_marked = self._skips and is_unlabelled_mark(label)
        if (is_blank(label) or is_marked) and not self.labels.is_out_of_scope(label):
            self._leave_out(location, "no label")
        elif is_list(label):
            self._bad.add(location, f"some cells are lists; {SEVERAL_LABELS}")
        elif not isinstance(label, Label):
            self._bad.add(location, f"no usable label, found {brief(label)}")
        else:
            if not self._unasked:
                texts = [field.title for field in roles.text.fields if not field.path]
                self._first_unasked = {
                    key: cell for key, cell in record.items() if key not in texts
                }
            self._unasked.append(len(self._states))
            self._classes.append(label)
            self._following.append(record[roles.after_label] if roles.after_label else None)
            return True
        return False

    def _ask_for_the_label(self) -> None:
        self._bad.refuse_any()
        counts = collections.Counter(self._classes)
        for label in list(filter(self.labels.is_out_of_scope, counts)):
            del counts[label]
        classes = classes_of(counts)
        first_location = self._locations[self._unasked[0]]
        refuse_an_exam(self._first_unasked, self._classes[0], classes, first_location)
        if len(classes) < 2:
            raise DataError(
                f"{self._name} has {'one label only' if classes else 'no labels'}; give the "
                f"options with {argument('questions')}"
            )
        self._refuse_shifted(counts)
        self._warnings |= dict.fromkeys(doubts_about(classes, counts))
        spec = {"type": "choice", "instructions": LABEL_INSTRUCTIONS, "criteria": list(classes)}
        try:
            asked = QuestionSet({LABEL_QUESTION: spec})
        except LayaError as error:
            raise DataError(f"{self._name}: the label column makes no question: {error}") from None
        for row, label in zip(self._unasked, self._classes, strict=True):
            self._asked[row], self._codes[row] = asked, (self.labels.code(asked.readers[0], label),)

    def _refuse_shifted(self, counts: collections.Counter[Label]) -> None:
        """Refuse a lone label with a usual one in the next cell, where a split text puts it."""
        shifted = [
            place
            for place, cell in enumerate(self._following)
            if isinstance(cell, str) and counts[cell.strip()] > 1
        ]
        # Where most rows are so, the next column is only another opinion.
        for place in shifted if 2 * len(shifted) < len(self._classes) else ():
            if counts[label := self._classes[place]] == 1:
                raise DataError(
                    f"{self._locations[self._unasked[place]]}: the label {brief(label)} is "
                    f"followed by the label {brief(self._following[place])}; put double quotes "
                    "around a text that holds a comma"
                )

    def _examples(self) -> tuple[list[Example], collections.Counter[str]]:
        """The examples, and for each question how many of them have no label for it."""
        known: dict[Any, tuple[tuple[Question, ...], tuple[Target, ...], list[str]]] = {}
        examples, blanks = [], collections.Counter[str]()
        problems = self.labels.problems
        rows = zip(
            self._asked, self._codes, self._locations, self._states, self._rests, strict=True
        )
        for asked, codes, location, state, (language, tags, model, kept) in rows:
            assert asked  # Each row has its questions by now.
            for code in codes if problems else ():
                if code in problems:
                    self._bad.add(location, problems[code])
            if (labelled := known.get((asked, codes))) is None:
                labelled = known[asked, codes] = self._labelled(asked, codes)
            questions, targets, missing = labelled
            if missing:
                blanks.update(missing)
            examples.append(
                Example(state, questions, targets, language, tags, model, location, kept)
            )
        return examples, blanks

    def _labelled(
        self, asked: QuestionSet, codes: Sequence[int]
    ) -> tuple[tuple[Question, ...], tuple[Target, ...], list[str]]:
        """The questions that have a label, their targets, and the ids of the others."""
        targets = tuple(self.labels.targets[code] for code in codes if code > MARKED)
        if len(targets) == len(asked.questions):
            return asked.questions, targets, []
        pairs = list(zip(asked.questions, codes, strict=True))
        questions = tuple(question for question, code in pairs if code > MARKED)
        return questions, targets, [str(question.id) for question, code in pairs if code <= MARKED]

    def _require_in_use(self, given: QuestionSet, in_use: Sequence[QuestionSet]) -> None:
        if not any(asked.questions == given.questions for asked in in_use):
            raise ArgumentError(
                f"every row of {self._name} has questions of its own, so "
                f"{argument('questions')} would not be used"
            )

    def _notes(
        self, examples: Sequence[Example], in_use: Sequence[QuestionSet], blanks: Mapping[str, int]
    ) -> Iterator[str]:
        yield from self._warnings
        yield from self.labels.notes()
        if skipped := self._count - len(examples):
            yield f"left out {skipped:,} of {self._count:,} rows, which have no label"
        if empty := sum(not example.state.text.strip() for example in examples):
            yield f"{empty:,} of the texts are empty"
        for reader in (reader for asked in in_use for reader in asked.readers):
            if reader.reworded:
                yield f"classes are matched to options by position: {brief(reader.reworded)}"
        if blanks:
            yield f"left out for want of a label, by question: {brief(dict(blanks))}"


def _state(value: Any, location: str) -> State:
    try:
        return parse_state(value, "the text")
    except LayaError as error:
        raise DataError(f"{location}: {error}") from None


def _kept(value: Any) -> Any:
    return None if is_blank(value) else value


def _name(value: Any) -> str | None:
    return None if is_blank(value) else str(value).strip()


def _tags(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split("[,;|]", value)
    items = value if hasattr(value, "__iter__") else [value]
    return tuple(dict.fromkeys(filter(None, map(_name, items))))
