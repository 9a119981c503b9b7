"""`load`, and the agent that it returns."""

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tokenizers
from jax.typing import DTypeLike
from numpy.typing import NDArray

import laya_jax
from laya_jax._util.compat import absent_attribute, explains_absent
from laya_jax._util.files import StrPath, require_format
from laya_jax._util.progress import tracked
from laya_jax.calibration import file as calibration_file
from laya_jax.calibration.calibration import (
    Bins,
    Calibration,
    MinConfidence,
    dropped_from,
    invalidate,
    require_servable,
)
from laya_jax.calibration.origin import Source
from laya_jax.calibration.provenance import MismatchWarning
from laya_jax.calibration.temperatures import Temperatures, parse_languages
from laya_jax.checkpoints import hub
from laya_jax.checkpoints.checkpoint import Checkpoint, Format
from laya_jax.checkpoints.configs import TABLES, budget_after_edit
from laya_jax.checkpoints.write import checkpoint_of
from laya_jax.datasets.columns import TextColumns
from laya_jax.datasets.inputs import frame_states, given_states
from laya_jax.errors import (
    ArgumentError,
    CalibrationWarning,
    InputTypeError,
    brief,
    require_choice,
    require_count,
    require_share,
    require_type,
    warn,
)
from laya_jax.fitting.reuse import retempered
from laya_jax.inference import pickling
from laya_jax.inference.decoding import decode
from laya_jax.inference.engine import Engine, EngineOptions, FlaxEngine, open_engine
from laya_jax.inference.requests import (
    Request,
    answer_requests,
    check_requests,
    until_failure,
    with_rules,
)
from laya_jax.inference.results import Result
from laya_jax.inference.wide_table import answers_frame
from laya_jax.inspection.embed import Layers, Pooling, embed
from laya_jax.inspection.explain import Target, explain
from laya_jax.inspection.explanation import Explanation
from laya_jax.inspection.function import AgentFunction
from laya_jax.inspection.shapley import MIN_EVALUATIONS
from laya_jax.inspection.tokens import Token, tokens_of
from laya_jax.kernels.backend import Backend
from laya_jax.logits.table import LabelledRows, Logits
from laya_jax.logits.tabulate import tabulate
from laya_jax.model.batch import Batch, unpacked
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.prompts import MAX_LEN, Budget, HeadMaxLen
from laya_jax.prompt.questions import Questions
from laya_jax.prompt.rows import PreparedQuestions
from laya_jax.prompt.states import (
    check_states,
    parse_state,
    plain_scalar,
    texts_of,
    to_json,
)
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import Device, Devices, refuse_after_fork
from laya_jax.runtime.executables import CacheDir
from laya_jax.runtime.runner import Stats
from laya_jax.strategies import long, schemas

# `fit` and `upstream` are imported where they are used. They bring in SciPy, which would add a
# fifth to the start of a process that only answers.


class Agent:
    """A loaded checkpoint that answers typed questions. `load` is another name for it.

    An agent is safe to call from many threads, and as a context manager it frees its weights.
    It can be copied, and pickled for a worker: as a reference to its checkpoint, or if its model
    was edited, with its weights.

    If the hub's latest commit cannot be had and no revision is pinned, the last whole copy is used,
    with a warning. An absent device gives a warning, and the CPU. An absent `encoder/` or
    `tokenizer/` is taken from the model that the config's `encoder` names.

    A worker loads a pickled agent when it is first asked something, checks the weights' identity,
    and keeps the last three models. A copy shares the weights until `model` is touched.

    Args:
        model_id_or_path: A checkpoint's folder in either format, a hub id, or an alias such as
            "english", "multilingual", "typed-decisions" or "demo". The folder of an `export` loads
            too, as an agent that answers but cannot be opened, saved or trained.
        device: "cpu", "cuda", "cuda:1", "tpu" or a `jax.Device`. By default, JAX's first.
        token: A hub token. By default, the hub library's own.
        subfolder: Where the checkpoint lies within the folder or repository.
        revision: A hub commit, branch or tag, or "reviewed" for the one that upstream pins.
        expected_sha256: Digests that the checkpoint's files must have, by relative path.
        lang_temperatures: For each language, `temperature` and `temperature_by_options`.
        calibration: What `load_calibration` takes, in place of the checkpoint's own.
        dtype: The type of matrix operands. "auto" is float32 on a CPU and 16-bit elsewhere.
            "int8" is quicker on a Hopper GPU, and changes some answers.
        kernels: "pallas", "cudnn", "xla", or "auto" for the first of those that suits the device.
        devices: Several devices to split batches over: "all", a count, a list or a mesh.
        token_budget: The most tokens in one step on one device, which bounds its memory.
        cache_dir: The folder that keeps compiled steps across processes, or None for none. "auto"
            is `LAYA_JAX_CACHE`, or else ~/.cache/laya-jax. Only you may be able to write there.
        pinned_io: Whether ids and logits may go through pinned memory, where that has been tried.
        deterministic: Whether to wait for each step's own bucket, so that the same call always
            gives the same bits. By default, only if `LAYA_JAX_DETERMINISTIC` is 1.

    Attributes:
        temperature: The temperatures for choice, score and noul questions. An edit to it or to the
            next two drops whatever was fitted on the old values, such as a guarantee.
        temperature_by_options: Exceptions to those, by option bucket.
        binning_map: Each option bucket's map from the top probability to the confidence, or None.
        cfg: The checkpoint's `rl_agent_config.json`, whose two budgets can be edited.
        model_id: The hub id, or the path as it was given.

    Raises:
        CheckpointNotFoundError: If there is no checkpoint there.
        CheckpointError: If it is damaged, or a digest differs.
        HubError: If it cannot be fetched and is not in the cache.
        ArgumentError: If the device cannot run the kernels that were asked for by name.
        DeviceMemoryError: If the device cannot hold the weights.

    Example:
        >>> agent = laya_jax.load("demo", "cpu")
        >>> agent.backend.dtype
        'float32'
    """

    @explains_absent
    def __init__(
        self,
        model_id_or_path: StrPath | Checkpoint = hub.DEFAULT_REPO,
        device: Device | str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        *,
        revision: str | None = None,
        expected_sha256: Mapping[str, str] | None = None,
        lang_temperatures: Mapping[str, Mapping[str, Any] | None] | None = None,
        calibration: "laya_jax.Fit | Calibration | StrPath | None" = None,
        dtype: DTypeLike = "auto",
        kernels: str = "auto",
        devices: Devices | None = None,
        token_budget: int | None = None,
        cache_dir: CacheDir = "auto",
        pinned_io: bool = True,
        deterministic: bool | None = None,
    ) -> None:
        if deterministic is None:
            deterministic = os.environ.get("LAYA_JAX_DETERMINISTIC", "").lower() in ("1", "true")
        if token_budget is not None:
            token_budget = require_count("token_budget", token_budget)
        running: dict[str, Any] = {
            "device": device,
            "devices": devices,
            "dtype": dtype,
            "kernels": kernels,
            "token_budget": token_budget,
            "cache_dir": cache_dir,
            "pinned_io": bool(pinned_io),
            "deterministic": bool(deterministic),
        }
        options = EngineOptions.of(**running)
        if isinstance(model_id_or_path, Checkpoint):
            folder = model_id_or_path.folder
            found = hub.ResolvedCheckpoint(folder, folder.name, None, None)
            engine, stored = open_engine(model_id_or_path, options)
        else:
            found = hub.locate(
                model_id_or_path, subfolder=subfolder, revision=revision, token=token
            )
            hub.verify_digests(found.folder, expected_sha256)
            engine, stored = open_engine(found.folder, options, token)
        self.model_id, self.subfolder, self.revision = found.name, found.subfolder, found.revision
        self._reference = pickling.Reference.to(found, engine, running)
        self._open_engine: Engine | None = engine  # None until an unpickled agent is first used.
        self._is_closed = False
        self._set_cfg(stored.settings, stored.budget)
        if isinstance(stored, Checkpoint):
            own = calibration_file.from_checkpoint(stored, found.name)
        else:
            own = calibration_file.from_export(stored)
        self._given_languages = parse_languages(lang_temperatures, own.temperatures)
        languages = {**own.languages, **self._given_languages}
        self._install(dataclasses.replace(own, languages=languages))
        if calibration is not None:
            self.load_calibration(calibration)
        elif mismatch := own.provenance.mismatch(self._identity):
            warn(mismatch, MismatchWarning)

    @explains_absent
    def predict(
        self,
        state: object,
        questions: Questions,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
    ) -> Result:
        """Answer each question about one state. `system_one` is another name for this.

        A state that is too long keeps its start, except that a list keeps its end. A conversation
        in a tuple or a dict keeps its start, as in upstream, and gets a warning when it is cut. So
        does NaN, which is answered as the word "NaN". A checkpoint's own temperatures, and those in
        upstream's files, are clamped to 0.5 to 5 with a warning.

        Args:
            state: Text, or anything that can be written as JSON.
            questions: A dict from each question's id to its `QuestionSpec`.
            lang: The state's language, which selects an entry of `lang_temperatures`.
            max_len: The most tokens in a row. By default, the checkpoint's limit.
            head_max_len: The most tokens for a question. "auto" widens both limits until it fits.
            min_confidence: Flags answers that are less sure: a number, or one by option bucket.
                It replaces a calibration's threshold for those buckets, and so its error target.

        Returns:
            A `Result`, which is a plain dict of `answers` and `usage`.

        Raises:
            QuestionError: If a question is malformed, or its options do not fit.
            StateError: If the state is None, too long, or cannot be written as JSON.
            NonFiniteError: If the logits are not finite.

        Example:
            >>> result = agent.predict("My card was stolen.", questions)
            >>> result["answers"]["team"]["choice"]
            'cards'
        """
        engine, prepared = self._prepare(questions, lang, max_len, head_max_len, min_confidence)
        (answered,) = engine.run([(parse_state(state), prepared)])
        return decode(*answered)[0]

    system_one = predict

    @explains_absent
    def predict_batch(
        self,
        states: Iterable[object],
        questions: Questions,
        batch_size: int | None = None,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
        sort_by_length: bool = False,
        text_column: TextColumns = None,
    ) -> list[Result]:
        """Answer the same questions about each state. All states are checked before any runs.

        Args:
            states: A list or other iterable of states; or with `text_column`, a data frame, a
                dataset or an iterable of dicts.
            questions, lang, max_len, head_max_len, min_confidence: As for `predict`.
            batch_size: Caps a step at this many states' worth of rows, which is rarely needed.
            sort_by_length: Has no effect, since packing removes the padding that sorting would.
            text_column: The column of `states` that holds the text, as for `read_dataset`.

        Returns:
            A `Result` for each state, in order.

        Raises:
            InputTypeError: If `states` is one text, a dict, a set, or a data frame without
                `text_column`.
            LayaError: As `predict` does.

        Example:
            >>> results = agent.predict_batch(["My card was stolen.", "Refund me."], questions)
            >>> [result["answers"]["refund"]["noul"] > 0.5 for result in results]
            [False, True]
        """
        checked = list(check_states(given_states(states, text_column, questions)))
        engine, prepared = self._prepare(questions, lang, max_len, head_max_len, min_confidence)
        work = ((state, prepared) for state in checked)
        results = engine.answer(work, batch_size, len(questions))
        return list(tracked(results, "answering", "texts", len(checked)))

    def predict_stream(
        self,
        states: Iterable[object],
        questions: Questions,
        batch_size: int | None = None,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
        text_column: TextColumns = None,
    ) -> Iterator[Result]:
        """Like `predict_batch` in constant memory: states are drawn as results are consumed.

        It reads a few steps ahead. If a state is bad, the results before it come first.

        Args:
            states, questions, batch_size, lang, max_len, head_max_len, min_confidence: As for
                `predict_batch`.
            text_column: Likewise.

        Returns:
            An iterator of results, in order.

        Raises:
            LayaError: As `predict_batch` does. A bad state raises after the results before it.
        """
        checked = check_states(given_states(states, text_column, questions))
        engine, prepared = self._prepare(questions, lang, max_len, head_max_len, min_confidence)
        work = ((state, prepared) for state in checked)
        results = until_failure(lambda good: engine.answer(good, batch_size, len(questions)), work)
        return _unless_forked(results)

    def predict_frame(
        self,
        texts: object,
        questions: Questions,
        *,
        text_column: TextColumns = None,
        probabilities: bool = False,
        lang: str | None = None,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
    ) -> Any:
        """Answer the same questions about each text, as the table that `laya-jax predict` writes.

        The last column, `truncated`, says whether the text was cut. In a dict of columns, an answer
        whose title is taken becomes `answer_team`, so that no label is overwritten.

        Args:
            texts: A list of states; a pandas, Polars or Arrow column or table; or a dict of
                columns, such as a batch of `datasets.map`.
            text_column: The column that holds the text. By default, it is found as in a file.
            probabilities: Whether to add a column for each option, such as `team_p_cards`.
            questions, lang, max_len, head_max_len, min_confidence: As for `predict`.

        Returns:
            A row for each text, with each question's answer and confidence. Polars, Arrow and a
            dict give their own kind. Anything else gives pandas, with the input's index if it had
            one.

        Raises:
            DataError: If there is no text column, or a cell of it is blank.
            LayaError: As `predict_batch` does.

        Example:
            >>> agent.predict_frame(["My card was stolen."], questions)["team"].tolist()
            ['cards']
        """
        checked = list(check_states(frame_states(texts, text_column, questions)))
        engine, prepared = self._prepare(questions, lang, max_len, head_max_len, min_confidence)
        # With no texts, a blank one shows which columns there are.
        work = ((state, prepared) for state in checked or [""])
        results = engine.answer(work, None, len(questions))
        shown = tracked(results, "answering", "texts", len(checked))
        return answers_frame(shown, texts, len(checked), probabilities)

    def predict_requests(
        self, requests: Iterable[Request], batch_size: int | None = None
    ) -> list[Result]:
        """Answer requests that each have their own questions, in one packed pass.

        Args:
            requests: Dicts of `predict`'s arguments, by name. All are checked before any runs.
            batch_size: As for `predict_batch`.

        Returns:
            A `Result` for each request, in order.

        Raises:
            LayaError: As `predict` does, with the request as its `location`.
        """
        checked = check_requests(requests)
        widest = max((len(request.questions) for request in checked), default=1)
        return list(answer_requests(self.engine, self.calibration, checked, batch_size, widest))

    @explains_absent
    def predict_long(
        self,
        state: object,
        questions: Questions,
        window: int | None = None,
        stride: int | None = None,
        aggregate: str = "auto",
        batch_size: int | None = None,
        lang: str | None = None,
    ) -> Result:
        """Read a state of any length in overlapping windows, keeping each question's best answer.

        Args:
            state, questions, lang: As for `predict`.
            window: The tokens in a window. By default, what fits beside the questions.
            stride: The tokens from one window's start to the next. By default, half a window.
            aggregate: Can only be "auto".
            batch_size: Caps a step at this many windows' worth of rows.

        Returns:
            A `Result`. If the state took several windows, each answer names its own `window`.

        Raises:
            ArgumentError: If the stride would skip text.
            QuestionError: If the options leave no room for a window.
        """
        if aggregate != "auto":
            raise ArgumentError(f"aggregate can only be 'auto', not {brief(aggregate)}")
        engine, prepared = self._prepare(questions, lang, None, None, None)
        windows = long.SlidingWindow.of(engine.builder.budget, prepared.prompts, window, stride)
        return long.read(
            parse_state(state),
            engine.builder.tokenizer,
            windows,
            lambda states: engine.answer(
                ((window_text, prepared) for window_text in states), batch_size, len(questions)
            ),
        )

    def decide(
        self,
        state: object,
        schema: object = None,
        *,
        questions: Questions | None = None,
        return_details: bool = False,
        **settings: Any,
    ) -> Any:
        """Fill in a flat schema from a state.

        Args:
            state, schema, questions, return_details, settings: As for `laya_jax.decide`.

        Returns:
            A dict of each field's value, or a `DecisionResult`.
        """
        return schemas.decide(
            self, state, schema, questions=questions, return_details=return_details, **settings
        )

    def decide_batch(
        self,
        states: Iterable[object],
        schema: object = None,
        *,
        questions: Questions | None = None,
        return_details: bool = False,
        **settings: Any,
    ) -> list[Any]:
        """Fill in a flat schema from each state, in one pass.

        Args:
            states, schema, questions, return_details, settings: As for `laya_jax.decide_batch`.
        """
        return schemas.decide_batch(
            self, states, schema, questions=questions, return_details=return_details, **settings
        )

    def encode(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        text_column: TextColumns = None,
        pad_to: int | None = None,
    ) -> Batch:
        """Make the input for `model`.

        Args:
            states, questions, max_len, head_max_len, text_column: As for `predict_batch`.
            pad_to: The length of every line, so that one compile serves many batches. It cuts
                nothing. By default, the least multiple of 64 that holds the longest row.

        Returns:
            A `Batch` with one line for each state and question, states outermost.

        Raises:
            ArgumentError: If a row is longer than `pad_to`, or the kernels cannot take that length.
            LayaError: As `predict_batch` does.

        Example:
            >>> agent.encode(["My card was stolen."], questions, pad_to=128).tokens.shape
            (3, 128)
        """
        builder = self.engine.builder
        if pad_to is not None:
            pad_to = require_count("pad_to", pad_to)
            if pad_to > MAX_LEN:
                raise ArgumentError(f"pad_to must be at most {MAX_LEN}, not {pad_to}")
            is_flax = isinstance(self.engine, FlaxEngine)
            if is_flax and pad_to % (multiple := self.backend.ops.token_multiple):
                raise ArgumentError(
                    f"pad_to must be a multiple of {multiple} for these kernels, not {pad_to}"
                )
        parsed, prompts, _ = builder.prepare(questions, max_len, head_max_len)
        checked = list(check_states(given_states(states, text_column, questions)))
        rows = builder.rows(checked, [prompts] * len(checked))
        if pad_to is not None and (longest := max(rows.lengths, default=0)) > pad_to:
            state, asked = divmod(rows.lengths.index(longest), len(prompts))
            raise ArgumentError(
                f"states[{state}] with question {brief(parsed[asked].id)} takes {longest} "
                f"tokens, more than pad_to={pad_to}; raise that, or cut the rows with "
                f"max_len={pad_to}"
            )
        return unpacked(rows, pad_to)

    def as_function(self, questions: Questions, lang: str | None = None) -> AgentFunction:
        """Make a JAX function of the model and its calibration, for `jit`, `grad` and `vmap`.

        A binning map, the thresholds and the prediction sets have no gradient, and are left out.

        Args:
            questions, lang: As for `predict`.

        Returns:
            A callable pytree from `encode(states, questions)` to the log probabilities that are
            served: [rows, K], in declared order, with -1e4 in the padding. Its leaves are those of
            its `model` and its `calibration`, as they are now. Pass it to `jit` as an argument, so
            that the weights do not become constants.

        Raises:
            ArgumentError: If there are no questions.

        Example:
            >>> batch = agent.encode(["My card was stolen."], questions)
            >>> jax.jit(lambda function: function(batch))(agent.as_function(questions)).shape
            (3, 3)
        """
        parsed = self.engine.builder.prepare(questions, None, None).questions
        return AgentFunction.of(self.engine.opened.model, self.calibration, parsed, lang)

    def tokens(self, batch: Batch) -> list[list[Token]]:
        """Read an encoded batch back, token by token.

        Args:
            batch: What `encode` returns.

        Returns:
            For each line, a `Token` for each of its columns up to the padding.

        Raises:
            InputTypeError: If `batch` is of another type.
            ArgumentError: If it holds an id that the tokenizer does not have.

        Example:
            >>> line = agent.tokens(agent.encode(["My card was stolen."], questions))[0]
            >>> [token.text.strip() for token in line if token.part == "state"]
            ['my', 'card', 'was', 'stolen', '.']
        """
        require_type("batch", batch, Batch, "agent.encode(states, questions)")
        return tokens_of(batch, self.engine.builder.tokenizer.backend)

    def embed(
        self,
        texts: Sequence[str],
        max_length: int = 512,
        *,
        layer: Layers = None,
        pooling: Pooling = "mean",
    ) -> NDArray[np.float32]:
        """Take the encoder's pooled hidden state for each text.

        Args:
            texts: The texts. Each is read alone, with no question.
            max_length: How many of each text's tokens are read.
            layer: An index into `hidden.encoder`: 0 for the embeddings, 1 for the first layer's
                output and -1 for the last's; a list of those; or "all". By default, the encoder's
                output, which is the last layer's after the final norm.
            pooling: "mean" over the text's tokens, or "cls" for its first token's state.

        Returns:
            A float32 array [texts, width], or for several layers [texts, layers, width].

        Raises:
            InputTypeError: If `texts` is one text.
            ArgumentError: If there is no such layer or pooling.
            StateError: If a text is None or too long.

        Example:
            >>> agent.embed(["My card was stolen.", "Refund me."], layer=[0, 2, -1]).shape
            (2, 3, 192)
        """
        if isinstance(texts, str):
            raise InputTypeError(
                "texts must be a list of texts, not str; for one text, pass [text]"
            )
        checked, max_length = texts_of(check_states(texts)), Budget(max_len=max_length).max_len
        pooling = require_choice("pooling", pooling, ("mean", "cls"))
        return embed(self.engine.opened, checked, max_length, layer, pooling)

    def explain(
        self,
        state: object,
        questions: Questions,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        min_confidence: MinConfidence | None = None,
        target: Target = None,
        tolerance: float = 0.1,
        max_steps: int = 256,
    ) -> Explanation:
        """Find how far each word of a state moved each answer, as its Shapley value.

        The model is asked again with some of the words deleted. What is explained has the
        calibration applied: the log-odds of a choice's answer, the log-odds of a noul's true, and a
        score's expected level. The same call draws the same deletions.

        Only what was read is explained. A state that is not text is explained as its JSON, and in
        scripts without spaces each token counts as a word.

        Args:
            state, questions, lang, max_len, head_max_len, min_confidence: As for `predict`.
            target: An option whose log-odds to explain instead, in each question that has it; or a
                dict of such options by question id.
            tolerance: The standard error to aim for, as a share of the strongest score.
            max_steps: The most rows to run for each question.

        Returns:
            An `Explanation`, which maps each question's id to an `Attribution`.

        Raises:
            ArgumentError: If `target` is no option, `tolerance` is not between 0 and 1, or
                `max_steps` is under 15.
            LayaError: As `predict` does.

        Example:
            >>> explanation = agent.explain("Please refund my order.", questions)
            >>> explanation["refund"].top(1)[0].text
            'refund'
        """
        tolerance = require_share("tolerance", tolerance)
        max_steps = require_count("max_steps", max_steps, MIN_EVALUATIONS)
        engine, prepared = self._prepare(questions, lang, max_len, head_max_len, min_confidence)
        return explain(engine, parse_state(state), prepared, target, tolerance, max_steps)

    def save(self, folder: StrPath, to: Format = "laya", *, overwrite: bool = False) -> None:
        """Write the model as it now is, with all of its calibration, as a checkpoint for `load`.

        A tensor keeps the checkpoint's type if that holds its values exactly, and otherwise takes a
        wider one. Weights that loading rounded to 16 bits are read again from the original folder.
        The configs follow layers that were removed, repeated or reordered. If the temperatures in
        the saved config are later changed by hand, they replace the whole calibration, with a
        warning.

        Args:
            folder: Where to write it. It appears only once it is whole.
            to: "laya", which upstream loads too, or "flax".
            overwrite: Whether to replace a checkpoint that is there. Nothing else ever is.

        Raises:
            ArgumentError: If the folder is taken, or no checkpoint can hold a model of this shape.
            NonFiniteError: If a weight holds NaN or infinity.
            OSError: If it cannot be written.

        Example:
            >>> agent.save("my-copy")
            >>> laya_jax.load("my-copy", "cpu").calibration == agent.calibration
            True
        """
        present_checkpoint(self).save(folder, to, overwrite=overwrite)

    def logits(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        max_len: int | None = None,
        head_max_len: HeadMaxLen = None,
        text_column: TextColumns = None,
    ) -> Logits:
        """Take the raw logits, with no temperature applied and the options in declared order.

        Args:
            states, questions, max_len, head_max_len, text_column: As for `predict_batch`.

        Returns:
            An unlabelled table with a row for each state and question, states outermost.

        Raises:
            LayaError: As `predict_batch` does.

        Example:
            >>> agent.logits(["My card was stolen."], questions).question_ids
            ('team', 'urgency', 'refund')
        """
        prepared = self.engine.builder.prepare(questions, max_len, head_max_len)
        checked = list(check_states(given_states(states, text_column, questions)))
        chunks = self.engine.run((state, prepared) for state in checked)
        return tabulate(chunks, self.source, len(checked))

    def warmup(self, shapes: Iterable[Sequence[int]] | None = None) -> float:
        """Compile ahead of the first request.

        Ctrl-C ends a wait, and the compile carries on. At exit Python waits for the current stage
        of any compile, unless Ctrl-C is pressed again.

        Args:
            shapes: (rows, tokens) pairs to prepare for. By default, enough that no request
                within the checkpoint's own `max_len` waits for a compile.

        Returns:
            The seconds that it took.

        Raises:
            ArgumentError: If a shape is not a pair of positive integers.
        """
        return self.engine.warm_up(shapes)

    def load_calibration(self, path: "laya_jax.Fit | Calibration | StrPath") -> None:
        """Serve a calibration from now on, with a warning if it was for other weights or `dtype`.

        Args:
            path: A calibration file of ours or upstream's, a `Fit`, or a `Calibration`.

        Raises:
            DataError: If the file is not a valid calibration. The agent is then unchanged.
        """
        from laya_jax.fitting.fit import resolve_calibration

        loaded = require_servable(resolve_calibration(path))
        if mismatch := loaded.provenance.mismatch(self._identity):
            warn(mismatch, MismatchWarning)
        languages = {**self._given_languages, **loaded.languages}
        self._install(dataclasses.replace(loaded, languages=languages))

    def save_calibration(self, path: StrPath) -> None:
        """Write what is served as a calibration file, which upstream reads too.

        The file names the weights that the calibration was fitted for, even if they are others.

        Args:
            path: The JSON file to write.

        Raises:
            OSError: If it cannot be written.
        """
        calibration, source = self.calibration, self.source
        if calibration.provenance.is_anothers(source):
            source = calibration.provenance.fitted_for
        calibration_file.save_calibration(path, calibration, source)

    def fit_temperatures(
        self, records: LabelledRows, compute_ece: bool = False, seed: int = 0
    ) -> dict[str, Any]:
        """Fit temperatures by upstream's rules and serve them. Absent types keep theirs.

        Args:
            records, compute_ece, seed: As for the function `fit_temperatures`.

        Returns:
            What that function returns.

        Raises:
            DataError: If a record is malformed.
        """
        from laya_jax.fitting.upstream import refit_temperatures

        fitted, result = refit_temperatures(self.calibration, records, compute_ece, seed)
        self._install(fitted)
        return result

    def fit_binning(self, records: LabelledRows, min_bucket_n: int = 200) -> dict[str, Bins]:
        """Fit upstream's histogram of confidence on the current temperatures, and serve it.

        Args:
            records, min_bucket_n: As for `fit_binning_map`.

        Returns:
            The map of each option bucket that was fitted.

        Raises:
            DataError: If a record is malformed.
        """
        from laya_jax.fitting.upstream import refit_binning

        fitted, binning_map = refit_binning(self.calibration, records, min_bucket_n)
        self._install(fitted)
        return binning_map

    @property
    def calibration(self) -> Calibration:
        """All that is applied to the logits, with any edits to the public tables.

        Guarantees hold only for the weights that they were fitted on, so an edit suspends them.
        """
        return self._calibration_of(self.engine)

    @property
    def source(self) -> Source:
        """The checkpoint's identity and calibration, as saved logits record them.

        Its `weights` is a digest of the tensors, the shape and the tokenizer. It guards against
        mistakes, and `expected_sha256` against forgery. Each edit gives a new random one.
        """
        served = calibration_file.to_json(self.calibration)
        return dataclasses.replace(self._identity, calibration=served)

    @property
    def model(self) -> DecisionModel:
        """The network. Any edit to its weights or its layers takes effect at the next call."""
        return self.engine.opened.acquire_model()

    @model.setter
    def model(self, model: DecisionModel) -> None:
        self.engine.opened.replace_model(model)

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """A copy of the checkpoint's tokenizer, so that its settings can be changed safely."""
        return copy.deepcopy(self.engine.builder.tokenizer.backend)

    @property
    def is_edited(self) -> bool:
        """Whether the weights, or the layers, are no longer those that were loaded."""
        return self.engine.edit_id is not None

    @property
    def device(self) -> Device:
        """The `jax.Device` that it runs on, or the first of several."""
        return self.engine.placement.devices[0]

    @property
    def folder(self) -> Path:
        """Where the checkpoint's files lie on this machine."""
        return self.engine.folder

    @property
    def backend(self) -> Backend:
        """The kernels and precision in use, and why."""
        return self.engine.runner.backend

    @property
    def ladder(self) -> tuple[Bucket, ...]:
        """Every (B, L) shape that a step can have. It is empty for an export, which takes any."""
        return self.engine.buckets

    @property
    def stats(self) -> Stats:
        """The counts of what this agent and its copies have done so far."""
        return self.engine.runner.counters.snapshot()

    @property
    def engine(self) -> Engine:
        """What runs the model, up to date with any edits. It is for the package's own use."""
        if self._is_closed:
            raise ArgumentError("this agent's `with` block has ended; load it again")
        refuse_after_fork()
        self._take_up_cfg()
        engine = self._open_engine or self._arrive()
        engine.follow(self._budget)
        return engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Let go of the weights."""
        self._reference.forget()
        self._reference = dataclasses.replace(self._reference, carried=None)
        self._open_engine, self._is_closed = None, True

    def __repr__(self) -> str:
        device = self._open_engine.placement.devices[0] if self._open_engine else None
        return f"Agent({self.model_id!r}, device={device})"

    def __copy__(self) -> Self:
        """No edit to either agent reaches the other. Until one is made, they share the weights."""
        engine = self.engine.copy() if self._is_loaded() else None
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _open_engine=engine)
        vars(twin).pop("tokenizer", None)
        for editable in ("cfg", "temperature", "temperature_by_options", "binning_map"):
            setattr(twin, editable, copy.deepcopy(getattr(self, editable)))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __getstate__(self) -> tuple[str, Mapping[str, Any] | None]:
        self._take_up_cfg()
        self._take_up_tables()
        reference = self._present_reference() if self._is_loaded() else self._reference
        state = {
            "format": pickling.FORMAT,
            "version": pickling.VERSION,
            "name": [self.model_id, self.subfolder, self.revision],
            "reference": reference.to_json(),
            "cfg": self.cfg,
            "calibration": calibration_file.to_json(self._calibration),
            "calibrated_edit": self._calibrated_edit,
            "languages": {
                code: temperatures.to_tables()
                for code, temperatures in self._given_languages.items()
            },
        }
        return to_json(state), reference.carried

    def __setstate__(self, pickled: tuple[str, Mapping[str, Any] | None]) -> None:
        """Nothing is loaded yet, since a cluster's scheduler unpickles tasks that it never runs."""
        text, carried = pickled
        state, name = json.loads(text), "the pickled agent"
        require_format(state, pickling.FORMAT, pickling.VERSION, name)
        self.model_id, self.subfolder, self.revision = state["name"]
        self._reference = pickling.Reference(**state["reference"], carried=carried)
        self._open_engine, self._is_closed = None, False
        self._set_cfg(state["cfg"], budget_after_edit(state["cfg"], state["cfg"]))
        calibration = calibration_file.from_json(state["calibration"], name)
        self._given_languages = parse_languages(state["languages"], calibration.temperatures)
        self._serve(calibration, state["calibrated_edit"])

    def _is_loaded(self) -> bool:
        """A closed agent counts as loaded, so that it is refused as for any other use."""
        return self._open_engine is not None or self._is_closed

    def _present_reference(self) -> pickling.Reference:
        engine, reference = self.engine, self._reference
        if engine.edit_id == reference.edit_id:
            return reference
        options, backend = reference.options, engine.opened.model.backend
        if backend != engine.opened.loaded_backend:
            options = {**options, "dtype": backend.dtype, "kernels": backend.kernels}
        return dataclasses.replace(
            reference,
            precision=engine.precision,
            options=options,
            edit_id=engine.edit_id,
            carried=pickling.packed(present_checkpoint(self)),
        )

    def _arrive(self) -> Engine:
        """Get an unpickled agent its engine."""
        engine = self._open_engine = self._reference.engine()
        mismatch = self._calibration.provenance.mismatch(self._identity)
        # Its sender was told of any mismatch but that of a new precision.
        if mismatch and engine.precision != self._reference.precision:
            warn(mismatch, MismatchWarning)
        return engine

    def _set_cfg(self, settings: dict[str, Any], budget: Budget) -> None:
        self.cfg, self._checked_cfg = copy.deepcopy(settings), copy.deepcopy(settings)
        self._budget = budget

    def _take_up_cfg(self) -> None:
        if self.cfg != self._checked_cfg:
            self._budget = budget_after_edit(self._checked_cfg, self.cfg)
            self._checked_cfg = copy.deepcopy(self.cfg)

    @property
    def _identity(self) -> Source:
        edit = self.engine.edit_id
        digest = f"edited-{edit}" if edit else self.engine.digest
        config = {key: plain_scalar(value) for key, value in self.cfg.items() if key not in TABLES}
        named = self.model_id, self.subfolder, self.revision
        return Source(*named, digest, config, dtype=self.engine.precision)

    def _install(self, calibration: Calibration) -> None:
        provenance = calibration.provenance
        if not provenance.fitted_for.model and provenance.is_for(self._identity):
            known = provenance._replace(fitted_for=self._identity)
            calibration = dataclasses.replace(calibration, provenance=known)
        self._serve(calibration, self.engine.edit_id)

    def _serve(self, calibration: Calibration, edit_id: str | None) -> None:
        """Take a calibration whose guarantees hold for the model in that state of editing."""
        self._calibration, self._calibrated_edit = calibration, edit_id
        self._has_warned_of_edit = False
        self.temperature = list(calibration.temperatures.by_type)
        self.temperature_by_options = dict(calibration.temperatures.by_options)
        self.binning_map = copy.deepcopy(dict(calibration.binning)) or None

    def _take_up_tables(self) -> None:
        old, binning = self._calibration, self.binning_map or {}
        by_type, by_options = tuple(self.temperature), self.temperature_by_options
        if (by_type, by_options) == (old.temperatures.by_type, old.temperatures.by_options) and (
            binning == old.binning
        ):
            return
        new = retempered(old, Temperatures(by_type, dict(by_options)), copy.deepcopy(binning))
        for note in dropped_from(new, old):
            warn(note, CalibrationWarning)
        self._calibration, self.binning_map = new, copy.deepcopy(dict(new.binning)) or None

    def _prepare(
        self,
        questions: Questions,
        lang: str | None,
        max_len: int | None,
        head_max_len: HeadMaxLen,
        min_confidence: MinConfidence | None,
    ) -> tuple[Engine, PreparedQuestions]:
        engine = self.engine
        prepared = engine.builder.prepare(questions, max_len, head_max_len)
        return engine, with_rules(prepared, self._calibration_of(engine), lang, min_confidence)

    def _calibration_of(self, engine: Engine) -> Calibration:
        self._take_up_tables()
        if engine.edit_id == self._calibrated_edit:
            self._has_warned_of_edit = False
            return self._calibration
        served = invalidate(self._calibration, "weights")
        if served != self._calibration and not self._has_warned_of_edit:
            warn(
                "the model was edited, so its abstention and prediction sets no longer apply",
                CalibrationWarning,
            )
            self._has_warned_of_edit = True
        return served

    if not TYPE_CHECKING:
        __getattr__ = absent_attribute


load = Agent


def _unless_forked(results: Iterator[Result]) -> Iterator[Result]:
    """A stream may be handed to a forked worker at any point."""
    refuse_after_fork()
    for result in results:
        yield result
        refuse_after_fork()


def present_checkpoint(agent: Agent) -> Checkpoint:
    """Return an agent as it now answers, which is what saving, exporting and training all take."""
    engine = agent.engine.opened
    tables, metadata = calibration_file.to_checkpoint(agent.calibration, agent.source)
    origin = engine.origin._replace(metadata=engine.origin.metadata | metadata)
    settings = {key: plain_scalar(value) for key, value in agent.cfg.items()}
    return checkpoint_of(engine.model, origin, settings | tables)
