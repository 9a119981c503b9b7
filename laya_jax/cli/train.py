"""`laya-jax train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import typer

from laya_jax.checkpoints.hub import DEFAULT_REPO
from laya_jax.cli import options, terminal
from laya_jax.errors import ArgumentError
from laya_jax.prompt.prompts import OptionLayout
from laya_jax.training import run
from laya_jax.training.config import Scratch, TrainConfig, Tune
from laya_jax.training.losses import LOSSES

_model, _data = options.in_panel("Model"), options.in_panel("Data")
_learning, _machine = options.in_panel("Learning"), options.in_panel("Machine")
_USUAL = TrainConfig()


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields of `TrainConfig`, with their help."""

    loss: Annotated[str, _learning(f"Minimise this loss, one of {', '.join(LOSSES)}.")] = (
        _USUAL.loss
    )
    tune: Annotated[Tune, _learning("What is trained.")] = _USUAL.tune
    lora_rank: Annotated[int, _learning("For --tune lora.")] = _USUAL.lora_rank
    epochs: Annotated[int, _learning("Passes over the data.")] = _USUAL.epochs
    batch_size: Annotated[int, _learning("Rows in each update.")] = _USUAL.batch_size
    encoder_lr: Annotated[float | None, _learning("By default, to suit the model.")] = None
    head_lr: Annotated[float | None, _learning("Likewise.")] = None
    warmup: Annotated[float, _learning("The share of updates with a rising rate.")] = _USUAL.warmup
    weight_decay: Annotated[float, _learning("AdamW's.")] = _USUAL.weight_decay
    grad_clip: Annotated[float, _learning("The largest norm; 0 for any.")] = _USUAL.grad_clip
    dropout: Annotated[float, _learning("In the head layers.")] = _USUAL.dropout
    label_smoothing: Annotated[float, _learning("The share spread over all options.")] = 0.0
    shuffle_options: Annotated[bool, _data("Show choices in a new order each time.")] = False
    max_options: Annotated[int | None, _data("Show a choice's label among this many.")] = None
    min_options: Annotated[int | None, _data("Vary that number, from this many up.")] = None
    holdout: Annotated[float, _data("The share of texts to measure on.")] = _USUAL.holdout
    max_len: options.MaxLen = None
    head_max_len: options.HeadMaxLen = None
    option_layout: Annotated[OptionLayout | None, _model("By default, the model's own.")] = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], _machine("Of products.")] = "auto"
    remat: Annotated[bool, _machine("Recompute activations, to save memory.")] = False
    token_budget: Annotated[int | None, _machine("Tokens in a micro-batch on a device.")] = None
    seed: options.Seed = 0


@options.grouped
def train(
    file: Annotated[Path, typer.Argument(help="Labelled data: CSV, TSV, JSON or Parquet.")],
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the checkpoint.")],
    model: Annotated[
        str, _model("A checkpoint, a ModernBERT backbone, or 'scratch'.", "--model", "-m")
    ] = DEFAULT_REPO,
    width: Annotated[int | None, _model("For scratch. By default, 192.")] = None,
    layers: Annotated[int | None, _model("For scratch. By default, 4.")] = None,
    vocab_size: Annotated[int | None, _model("For scratch. By default, 4096.")] = None,
    questions: options.LabelledQuestions = None,
    validation: Annotated[Path | None, _data("Data to measure on, in place of a share.")] = None,
    text_column: options.TextColumn = None,
    label_column: options.LabelColumn = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    as_json: options.AsJson = False,
    device: options.Device = None,
    devices: options.DeviceCount = None,
    save_seconds: Annotated[float, _machine("How often to save, for resuming.", min=0)] = 300,
    settings: Settings,
) -> None:
    """Fine-tune a model on labelled data. If it is killed, the same command resumes."""
    sizes = {"width": width, "layers": layers, "vocab_size": vocab_size}
    given = {name: size for name, size in sizes.items() if size is not None}
    if given and model != "scratch":
        raise ArgumentError("--width, --layers and --vocab-size are for --model scratch")
    with terminal.counter("Training") as count:
        result = run.train(
            Scratch(**given) if given else model,
            file,
            questions,
            out=out,
            validation=validation,
            text_column=text_column,
            label_column=label_column,
            device=device,
            devices=devices,
            overwrite=overwrite,
            save_seconds=save_seconds,
            progress=lambda done, total, loss: count(done, total, f", loss {loss:.3f}"),
            **dataclasses.asdict(settings),
        )
    terminal.present(result, as_json=as_json, saved=[out])
