"""`train`: from labelled data to a calibrated checkpoint in upstream's format."""

import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from laya_jax._util.atomic import atomic_folder, require_writable, write_json
from laya_jax._util.files import StrPath
from laya_jax._util.progress import progress_bar
from laya_jax.agent import Agent
from laya_jax.calibration.fit import Fit
from laya_jax.calibration.fitter import MIN_ROWS
from laya_jax.calibration.provenance import TrainingRows
from laya_jax.calibration.refit import calibrate
from laya_jax.calibration.selection import MIN_STATES
from laya_jax.calibration.temperatures import Temperatures
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.checkpoint import Checkpoint
from laya_jax.checkpoints.formats import Weights
from laya_jax.datasets.columns import ColumnName, TextColumns
from laya_jax.datasets.examples import (
    OUT_OF_SCOPE,
    Dataset,
    Example,
    digest_examples,
    prepare_examples,
    questions_of,
)
from laya_jax.datasets.labelled import read_dataset
from laya_jax.datasets.readers import Data
from laya_jax.errors import ArgumentError, DataError, NonFiniteError, brief, warn
from laya_jax.evaluation.report import Report
from laya_jax.evaluation.run import evaluate
from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, digest_of
from laya_jax.logits.sketch import Sketch, text_hashes
from laya_jax.prompt.prompts import budget_for
from laya_jax.prompt.questions import QUESTION_TYPES, Questions
from laya_jax.prompt.rows import RowBuilder
from laya_jax.prompt.states import to_json
from laya_jax.runtime.devices import Device, Devices, Placement, choose_placement
from laya_jax.training.batches import Batches
from laya_jax.training.config import TrainConfig, with_rates, with_settings
from laya_jax.training.loop import Loop, Progress
from laya_jax.training.result import Training
from laya_jax.training.start import Start, Trainable, resolve_start
from laya_jax.training.workspace import RunIdentity, Workspace

_MAX_HELD_OUT_STATES = 5000
_FEW_UPDATES = 30


def train(
    model: Trainable,
    data: Dataset | Data,
    questions: Questions | StrPath | None = None,
    *,
    out: StrPath,
    validation: Dataset | Data | None = None,
    text_column: TextColumns = None,
    label_column: ColumnName | None = None,
    config: TrainConfig | None = None,
    device: Device | str | None = None,
    devices: Devices | None = None,
    overwrite: bool = False,
    save_seconds: float = 300,
    progress: Progress | None = None,
    skip_unlabelled: bool = False,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | None = None,
    **settings: Any,
) -> Training:
    """Fine-tune a model, calibrate it and write it out. If it is killed, the same call resumes.

    Args:
        model: An agent, which is not changed; a checkpoint's folder, hub id or alias; a ModernBERT
            backbone's; or "scratch", or a `Scratch` with other sizes.
        data, questions, text_column, label_column: As for `read_dataset`.
        out: A new folder for the checkpoint, which is in upstream's format.
        validation: Rows to measure and calibrate on, in place of a share of `data`.
        config: The settings.
        device: As for `load`.
        devices: Several devices to split each micro-batch over.
        overwrite: Replace a checkpoint at `out`, and the unfinished state of any other run.
        save_seconds: How often the state is saved for resuming.
        progress: Is called with the updates that are done, their total, and the latest loss,
            in place of a bar.
        skip_unlabelled, header, encoding, sheet: As for `read_dataset`.
        settings: Fields of `TrainConfig`, which take the place of those in `config`.

    Returns:
        The losses, and the figures on the held-out rows.

    Raises:
        ArgumentError: If a setting is bad, or `out` must not be replaced.
        DataError: If the data are bad, or the unfinished state is damaged or another run's.
        NonFiniteError: If the loss is not finite. The last good weights are then kept.
        DeviceMemoryError: If a step does not fit the device.

    Example:
        >>> data = "examples/labelled.csv", "examples/questions.json"
        >>> result = laya_jax.train(agent, *data, out="tuned", tune="head", epochs=1)
        >>> result.report.overall["accuracy"] > 0.5
        True
    """
    config, started = with_settings(config, settings), time.perf_counter()
    if jax.process_count() > 1:
        raise ArgumentError("train runs in one process; give it several devices with devices=")
    if isinstance(model, Agent) and device is None and devices is None:
        device = model.device
    placement, workspace = choose_placement(device, devices), Workspace(out, overwrite=overwrite)
    require_writable(workspace.out)
    reading: dict[str, Any] = {"text_column": text_column, "label_column": label_column}
    reading |= {"header": header, "encoding": encoding, "sheet": sheet}
    reading["skip_unlabelled"] = skip_unlabelled
    whole = read_dataset(data, questions, **reading)
    if any(OUT_OF_SCOPE in example.targets for example in whole.examples):
        raise DataError(f"{whole.name} has rows that are out of scope, which cannot be trained on")
    given = None if validation is None else read_dataset(validation, whole.questions, **reading)
    training, held_out = _split(whole, given, config)

    with tempfile.TemporaryDirectory() as scratch:
        start = resolve_start(model, training.examples, config, Path(scratch))
        checkpoint = _configured(start.checkpoint, config, [*training.examples, *held_out.examples])
        size = sum(tensor.size for tensor in checkpoint.weights.tensors.values())
        config = with_rates(config, size, from_scratch=start.kind == "scratch")
        tokenizer, option_layout = checkpoint.tokenizer, checkpoint.config.option_layout
        batches = Batches(training.examples, tokenizer, option_layout, checkpoint.budget, config)
        prepare_examples(RowBuilder(tokenizer, option_layout, checkpoint.budget), held_out.examples)
        notes = list(_notes(batches, held_out))
        for note in notes:
            warn(note)
        before = _measure_start(start, held_out, config, placement)

        settled = dataclasses.replace(config, **dataclasses.asdict(checkpoint.budget))
        identity = RunIdentity(checkpoint.digest(), digest_examples(training.examples), settled)
        loop = Loop(checkpoint, batches, config, placement, workspace, identity)
        with nullcontext(progress) if progress else progress_bar("training", "updates") as update:
            outcome = loop.run(save_seconds, update)
        del loop  # Frees the device for the evaluation.
        if outcome.resumed_from:
            notes.append(f"resumed after update {outcome.resumed_from:,}")

        workspace.require_replaceable()  # Again, since hours may have passed.
        with atomic_folder(workspace.out, replace=overwrite) as folder:
            trained = dataclasses.replace(
                checkpoint,
                weights=_halved(outcome.tensors),
                folder=Path(out),
                settings=checkpoint.settings | _training_rows(checkpoint, batches).to_settings(),
            )
            report, fit = _write(trained, folder, held_out, placement, config.seed)
            notes += _calibration_notes(batches, fit)
            result = Training(
                out=Path(out),
                base=start.name,
                config=config,
                rows=len(batches.items),
                losses=outcome.losses,
                before=before,
                report=report,
                fit=fit,
                seconds=time.perf_counter() - started,
                notes=(*whole.notes, *notes, *(fit.notes if fit and fit.method != "none" else ())),
            )
            write_json(folder / filenames.TRAINING_REPORT, result.to_json())
            if whole.questions:
                (folder / filenames.QUESTIONS).write_text(to_json(whole.questions) + "\n", "utf-8")
    workspace.remove()
    return result


def _split(whole: Dataset, given: Dataset | None, config: TrainConfig) -> tuple[Dataset, Dataset]:
    """By state, so that no text is on both sides."""
    if given:
        held = {example.state.text for example in given.examples}
    else:
        texts = list(dict.fromkeys(example.state.text for example in whole.examples))
        count = min(math.ceil(config.holdout * len(texts)), _MAX_HELD_OUT_STATES, len(texts) - 1)
        held = {
            texts[n] for n in np.random.default_rng(config.seed).permutation(len(texts))[:count]
        }
    kept = [example for example in whole.examples if example.state.text not in held]
    if not kept:
        raise DataError("every training text is in the validation data too")
    if given and len(kept) < len(whole):
        warn(f"left out {len(whole) - len(kept):,} training rows that the validation data repeat")
    rest = [example for example in whole.examples if example.state.text in held]
    return Dataset(whole.name, kept, None), given or Dataset("the held-out rows", rest, None)


def _configured(
    checkpoint: Checkpoint, config: TrainConfig, examples: Sequence[Example]
) -> Checkpoint:
    """With the run's budgets and layout, and without temperatures that training makes stale."""
    wanted = config.max_len, config.head_max_len
    budget = budget_for(questions_of(examples), checkpoint.tokenizer, checkpoint.budget, *wanted)
    option_layout = config.option_layout or checkpoint.config.option_layout
    changes = {"option_layout": option_layout, **Temperatures().to_tables()}
    return dataclasses.replace(
        checkpoint,
        budget=budget,
        config=dataclasses.replace(checkpoint.config, option_layout=option_layout),
        settings=checkpoint.settings | dataclasses.asdict(budget) | changes,
    )


def _training_rows(start: Checkpoint, batches: Batches) -> TrainingRows:
    """So that a report on these same rows can say that the model has seen them."""
    digests = [digest_of(item.example.state.text) for item in batches.items]
    questions = Column.of_objects([item.question for item in batches.items], QuestionKey.of)
    earlier = TrainingRows.of(start.settings).trained_on
    return TrainingRows(earlier.union(Sketch.of(text_hashes(digests, questions))))


def _notes(batches: Batches, held_out: Dataset) -> Iterator[str]:
    yield from itertools.islice(batches.truncations, 3)
    if batches.truncated:
        yield f"the model sees only part of the text in {batches.truncated:,} rows; see max_len"
    if batches.updates < _FEW_UPDATES:
        yield f"{batches.updates} updates are few to learn from; raise epochs or lower batch_size"
    if not held_out:
        yield "nothing is held out, so the model is neither measured nor calibrated"


def _calibration_notes(batches: Batches, fit: Fit | None) -> Iterator[str]:
    if fit is None or fit.method == "none":
        yield (
            "all temperatures are now 1; the starting model's were fitted to other weights, "
            "and the held-out rows support no new ones"
        )
        return
    yield (
        "the temperatures were fitted on the held-out rows, which flatters their nll and ece; "
        "the calibration's own figures are cross-validated"
    )
    if others := set(QUESTION_TYPES) - {item.question.type for item in batches.items}:
        yield f"nothing was held out for {' or '.join(sorted(others))}, whose temperature is now 1"


def _measure_start(
    start: Start, held_out: Dataset, config: TrainConfig, placement: Placement
) -> Report | None:
    if start.kind != "checkpoint" or not held_out:
        return None
    with Agent(start.checkpoint, placement.devices[0], deterministic=True) as agent:
        return evaluate(agent, held_out, max_len=config.max_len, head_max_len=config.head_max_len)


def _halved(tensors: dict[str, np.ndarray]) -> Weights:
    with np.errstate(over="ignore"):
        halved = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    if lost := [name for name, tensor in halved.items() if not np.isfinite(tensor).all()]:
        raise NonFiniteError(f"{brief(lost)} grew beyond float16; try a lower learning rate")
    return Weights(halved)


def _write(
    trained: Checkpoint, folder: Path, held_out: Dataset, placement: Placement, seed: int
) -> tuple[Report | None, Fit | None]:
    """The figures are of the weights as they are stored."""
    report = fit = None
    if held_out:
        with Agent(trained, placement.devices[0], deterministic=True) as agent:
            logits = evaluate(agent, held_out, draws=0).logits
        is_enough = logits.states.max() + 1 >= MIN_STATES and logits.buckets.groups(MIN_ROWS)
        fit = calibrate(logits, "temperature" if is_enough else "none", seed=seed)
        report = Report.of(logits, fit, seed=seed, config={"data": held_out.name})
        tables = fit.calibration.temperatures.to_tables()
        seen = TrainingRows.of(trained.settings)._replace(
            calibrated_on=fit.calibration.provenance.fitted_on
        )
        trained = dataclasses.replace(
            trained, settings=trained.settings | tables | seen.to_settings()
        )
    trained.write_into(folder)
    return report, fit
