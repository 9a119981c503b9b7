"""`load`, and the agent that it returns."""

import dataclasses
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from jax.typing import DTypeLike

from laya_jax.calibration import file as calibration_file
from laya_jax.calibration import records as upstream_fits
from laya_jax.calibration.abstention import MinConfidence, parse_thresholds
from laya_jax.calibration.fit import CalibrationSource, resolve_calibration
from laya_jax.calibration.rules import Bins, Calibration
from laya_jax.convert import hub
from laya_jax.convert.checkpoint import Checkpoint, read_checkpoint
from laya_jax.convert.tensors import build_model
from laya_jax.datasets.examples import Example
from laya_jax.decoding import decode
from laya_jax.errors import ArgumentError, brief, require_count, warn
from laya_jax.files import StrPath
from laya_jax.kernels.backend import Backend, Kernels, choose_backend
from laya_jax.logits.origin import Source
from laya_jax.logits.scored import Scored, key_of, tabulate
from laya_jax.logits.table import Logits
from laya_jax.model.batch import Batch
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.prompts import MAX_LEN
from laya_jax.prompt.questions import Questions
from laya_jax.prompt.rows import Asked, RowBuilder
from laya_jax.prompt.states import State, parse_state, parse_states
from laya_jax.results import Result
from laya_jax.runtime.buckets import Bucket, default_ladder
from laya_jax.runtime.devices import Device, Devices, choose_placement
from laya_jax.runtime.packing import Size, best_bucket
from laya_jax.runtime.runner import Runner
from laya_jax.runtime.stats import Stats
from laya_jax.scoring import prompted, score
from laya_jax.temperatures import TABLES, Temperatures, parse_languages, parse_temperatures


class Agent:
    """A loaded checkpoint that answers typed questions. Safe to call from many threads.

    Args:
        model_id_or_path: A checkpoint's folder in either format, a hub id, or an alias such as
            "english", "multilingual", "typed-decisions" or "demo".
        device: "cpu", "cuda", "cuda:1", "tpu" or a `jax.Device`. By default, JAX's first.
        token: A hub token. By default, the hub library's own.
        subfolder: Where the checkpoint lies within the folder or repository.
        revision: A hub commit, branch or tag, or "reviewed".
        expected_sha256: Digests that the checkpoint's files must have, by relative path.
        lang_temperatures: For each language, `temperature` and `temperature_by_options`.
        calibration: What `load_calibration` takes, in place of the checkpoint's temperatures.
        dtype: The type of matrix operands. "auto" is float32 on a CPU and 16-bit elsewhere.
        kernels: "pallas", "xla", or "auto" for Pallas where it runs.
        devices: Several devices to split batches over: "all", a count, a list or a mesh.
        token_budget: The most tokens in one step on one device, which bounds its memory.
        cache_dir: A folder, writable only by you, that keeps compiled steps across processes.
    """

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
        calibration: CalibrationSource | None = None,
        dtype: DTypeLike = "auto",
        kernels: Kernels = "auto",
        devices: Devices | None = None,
        token_budget: int | None = None,
        cache_dir: StrPath | None = None,
    ) -> None:
        if token_budget is not None:
            token_budget = require_count("token_budget", token_budget)
        if not isinstance(cache_dir, str | os.PathLike | None):
            raise ArgumentError(f"cache_dir must be a folder's path, not {brief(cache_dir)}")
        placement = choose_placement(device, devices)
        if isinstance(checkpoint := model_id_or_path, Checkpoint):
            place = hub.Location(checkpoint.folder, checkpoint.folder.name, None, None)
        else:
            place = hub.locate(checkpoint, subfolder=subfolder, revision=revision, token=token)
            hub.verify_digests(place.folder, expected_sha256)
            checkpoint = read_checkpoint(place.folder, token)
        config = checkpoint.config

        self.model_id, self.subfolder, self.revision = place.name, place.subfolder, place.revision
        self.folder, self.cfg = place.folder.resolve(), checkpoint.settings
        self.device = placement.devices[0]
        served = parse_temperatures(self.cfg, f"checkpoint {place.name}")
        self._digest = checkpoint.weights.digest()
        self._install(Calibration(served))
        self._given_languages = parse_languages(lang_temperatures, served)
        self._budget = checkpoint.budget
        self._builder = RowBuilder(checkpoint.tokenizer, config.option_layout)

        head_dims = {config.head_dim, config.width // config.decision_heads}
        backend = choose_backend(
            kernels, dtype, self.device, head_dims=head_dims, mlp_width=config.mlp_width
        )
        ladder = default_ladder(
            self.device.platform,
            backend.is_pallas,
            self._budget.max_len,
            token_budget,
            len(placement.devices),
        )
        model = build_model(config, checkpoint.weights.tensors, backend, self.device)
        self._open_runner: Runner | None = Runner(model, placement, ladder, cache_dir)
        if calibration is not None:
            self.load_calibration(calibration)
        self._install(_with_languages(self.calibration, self._given_languages))

    def predict(
        self,
        state: object,
        questions: Questions,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: int | None = None,
        min_confidence: MinConfidence | None = None,
    ) -> Result:
        """Answer each question about one state: text, or anything that can be written as JSON.

        Args:
            lang: Selects an entry of `lang_temperatures`.
            max_len, head_max_len: Token budgets for a row, and for its question's part.
            min_confidence: Flags answers that are less sure. A number, or one for each bucket.
        """
        states = [parse_state(state)]
        (result,) = self._answer(
            states, questions, None, lang, max_len, head_max_len, min_confidence
        )
        return result

    system_one = predict

    def predict_batch(
        self,
        states: Iterable[object],
        questions: Questions,
        batch_size: int | None = None,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: int | None = None,
        min_confidence: MinConfidence | None = None,
        sort_by_length: bool = False,
    ) -> list[Result]:
        """`predict` for each state, in order. All states are checked before any runs.

        Args:
            batch_size: Caps a step at this many states' worth of rows. Rarely needed, since the
                token budget bounds memory.
            sort_by_length: Has no effect. Packing removes the padding that sorting would.
        """
        checked = list(parse_states(states))
        return list(
            self._answer(
                checked, questions, batch_size, lang, max_len, head_max_len, min_confidence
            )
        )

    def predict_stream(
        self,
        states: Iterable[object],
        questions: Questions,
        batch_size: int | None = None,
        lang: str | None = None,
        *,
        max_len: int | None = None,
        head_max_len: int | None = None,
        min_confidence: MinConfidence | None = None,
    ) -> Iterator[Result]:
        """Like `predict_batch` in constant memory: states are drawn as results are consumed.

        If a state is bad or its source fails, the results before it come first, then the error.
        """
        source, failures = parse_states(states), []

        def until_failure() -> Iterator[State]:
            try:
                yield from source
            except Exception as error:
                failures.append(error)

        def then_raise(results: Iterator[Result]) -> Iterator[Result]:
            yield from results
            if failures:
                raise failures[0]

        return then_raise(
            self._answer(
                until_failure(), questions, batch_size, lang, max_len, head_max_len, min_confidence
            )
        )

    def logits(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        max_len: int | None = None,
        head_max_len: int | None = None,
    ) -> Logits:
        """The raw logits for each state and question, with options in declared order."""
        asked = self._prepare(questions, max_len, head_max_len)
        checked = list(parse_states(states))
        scored = score(self._runner, self._builder, ((state, asked) for state in checked))
        return tabulate(zip(checked, scored, strict=True), self.source)

    def score_examples(
        self,
        examples: Sequence[Example],
        max_len: int | None = None,
        head_max_len: int | None = None,
    ) -> Iterator[tuple[Source, list[Scored]]]:
        """Each example's raw outputs, in one packed stream. This is what `evaluate` calls."""
        if any(example.model for example in examples):
            warn("some rows name a model, which only a router obeys; this one answers them all")
        work = prompted(self._builder, examples, self._budget.override(max_len, head_max_len))
        source = self.source
        return ((source, rows) for rows in score(self._runner, self._builder, work))

    def fingerprint(self) -> str:
        """Changes with whatever would change saved logits, so that a resumed run mixes none."""
        source = self.source
        return repr((source.weights, source.config, source.calibration, self.backend.dtype))

    def encode(
        self,
        states: Iterable[object],
        questions: Questions,
        *,
        max_len: int | None = None,
        head_max_len: int | None = None,
    ) -> Batch:
        """The input for `model`: one line for each state and question, states outermost."""
        _, prompts = self._prepare(questions, max_len, head_max_len)
        return Batch.of_rows(
            list(self._builder.rows((state, prompts) for state in parse_states(states)))
        )

    def warmup(self, shapes: Iterable[Sequence[int]] | None = None) -> float:
        """Compile ahead of the first request, and return the seconds that it took.

        Args:
            shapes: (rows, tokens) pairs to prepare for. By default, every bucket that the
                checkpoint's own `max_len` can lead to.
        """
        start, ladder = time.perf_counter(), self._runner.ladder
        if shapes is None:
            longest = best_bucket([Size(self._budget.max_len, 1)], ladder)
            buckets = [b for b in ladder.buckets if b in ladder.batched or b <= longest]
        else:
            listed = shapes if isinstance(shapes, Iterable) else [shapes]
            buckets = list({best_bucket(_rows_of(shape), ladder) for shape in listed})
        self._runner.warm_up(buckets)
        return time.perf_counter() - start

    def load_calibration(self, path: CalibrationSource) -> None:
        """Serve a calibration file, ours or upstream's, or what `calibrate` returned."""
        loaded = resolve_calibration(path, self.source)
        self._install(_with_languages(loaded, {**self._given_languages, **loaded.languages}))

    def save_calibration(self, path: StrPath) -> None:
        calibration_file.save_calibration(path, self.calibration, self.source)

    def fit_temperatures(
        self, records: upstream_fits.Records, compute_ece: bool = False, seed: int = 0
    ) -> dict[str, Any]:
        """Fit temperatures by upstream's rules and serve them. Absent types keep theirs."""
        fitted, result = upstream_fits.refit_temperatures(
            self.calibration, records, compute_ece, seed
        )
        self._install(fitted)
        return result

    def fit_binning(
        self, records: upstream_fits.Records, min_bucket_n: int = 200
    ) -> dict[str, Bins]:
        """Fit upstream's histogram of confidence on the current temperatures, and serve it."""
        fitted, binning_map = upstream_fits.refit_binning(self.calibration, records, min_bucket_n)
        self._install(fitted)
        return binning_map

    @property
    def calibration(self) -> Calibration:
        """All that is applied to the logits, with any edits to the public tables."""
        temperatures = Temperatures(tuple(self.temperature), self.temperature_by_options)
        return dataclasses.replace(
            self._calibration, temperatures=temperatures, binning=self.binning_map or {}
        )

    @property
    def source(self) -> Source:
        """The checkpoint's identity and calibration, as saved logits record them."""
        # Edited weights match no digest, not even that of an earlier edit.
        digest = f"edited-{secrets.token_hex(4)}" if self.is_edited else self._digest
        config = {key: value for key, value in self.cfg.items() if key not in TABLES}
        served = calibration_file.to_json(self.calibration)
        return Source(self.model_id, self.subfolder, self.revision, digest, config, served)

    @property
    def model(self) -> DecisionModel:
        """The network. Edited weights take effect at once; assign it after any other edit."""
        return self._runner.lend_model()

    @model.setter
    def model(self, model: DecisionModel) -> None:
        config = self._runner.model.config
        if not isinstance(model, DecisionModel) or (
            (model.config.option_layout, model.config.vocab_size)
            != (config.option_layout, config.vocab_size)
        ):
            raise ArgumentError(
                "agent.model takes a DecisionModel of the same vocabulary and option layout"
            )
        self._runner.set_model(model)
        self._runner.lend_model()

    @property
    def is_edited(self) -> bool:
        """Whether the weights are no longer those that were loaded."""
        return self._runner.is_edited

    @property
    def backend(self) -> Backend:
        """The kernels and precision in use, and why."""
        return self._runner.model.backend

    @property
    def ladder(self) -> tuple[Bucket, ...]:
        """Every (B, L) shape that a step can have."""
        return self._runner.ladder.buckets

    @property
    def stats(self) -> Stats:
        return self._runner.counters.snapshot()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Let go of the weights."""
        self._open_runner = None

    def __repr__(self) -> str:
        return f"Agent({self.model_id!r}, device={self.device})"

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise ArgumentError("this agent's `with` block has ended; load it again")
        return self._open_runner

    def _install(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self.temperature = list(calibration.temperatures.by_type)
        self.temperature_by_options = dict(calibration.temperatures.by_options)
        self.binning_map = dict(calibration.binning) or None

    def _prepare(
        self, questions: Questions, max_len: int | None, head_max_len: int | None
    ) -> Asked:
        return self._builder.prepare(questions, self._budget.override(max_len, head_max_len))

    def _answer(
        self,
        states: Iterable[State],
        questions: Questions,
        batch_size: int | None,
        lang: str | None,
        max_len: int | None,
        head_max_len: int | None,
        min_confidence: MinConfidence | None,
    ) -> Iterator[Result]:
        """Check the arguments now, and answer lazily."""
        thresholds = None if min_confidence is None else parse_thresholds(min_confidence)
        asked, calibration = self._prepare(questions, max_len, head_max_len), self.calibration
        rules = [calibration.rule(key_of(each), lang, thresholds) for each in asked.questions]
        most_rows = None
        if not (batch_size is None or (isinstance(batch_size, int) and batch_size <= 0)):
            most_rows = require_count("batch_size", batch_size) * len(rules)
        work = ((state, asked) for state in states)
        return (decode(rows, rules) for rows in score(self._runner, self._builder, work, most_rows))


load = Agent


def _with_languages(calibration: Calibration, languages: Mapping[str, Temperatures]) -> Calibration:
    return dataclasses.replace(calibration, languages={**calibration.languages, **languages})


def _rows_of(shape: Sequence[int]) -> list[Size]:
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise ArgumentError(f"warmup takes a list of (rows, tokens) pairs, not of {brief(shape)}")
    rows, tokens = require_count("rows", shape[0]), require_count("tokens", shape[1])
    return [Size(min(tokens, MAX_LEN), 1)] * min(rows, MAX_LEN)
