"""The benchmark's sections. Each returns its raw samples."""

import collections
import dataclasses
import functools
import gc
import importlib.util
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import laya_jax
from benchmarks import (
    ablations,
    baseline,
    calls,
    check,
    cold,
    contenders,
    frozen_encoder,
    host,
    kernels,
    precisions,
    refit,
    serving,
    training,
)
from benchmarks.comparisons import compare_batches, compare_requests, timed
from benchmarks.contenders import UPSTREAM, Contender
from benchmarks.device_time import kernel_microseconds
from benchmarks.standins import MULTILINGUAL_SIZE, write_standin
from benchmarks.workloads import LENGTHS, QUESTIONS, Texts, passages, several_questions
from laya_jax.datasets.inputs import read_inputs
from laya_jax.runtime import executables
from laya_jax.runtime.runner import run

_COLD_TURNS = 3


@dataclasses.dataclass
class Bench:
    """The model, its contenders, and sample sizes that suit the device."""

    model: Path
    scratch: Path
    prose: Path | None = None
    short_texts: Path | None = None
    baseline: Path | None = None

    def __post_init__(self) -> None:
        self.agent = laya_jax.load(self.model, cache_dir=self.scratch / "steps")
        self.on_gpu = self.agent.device.platform == "gpu"
        self.texts = Texts(self.model)
        self.overhead = int((self.agent.encode([""], QUESTIONS).segments > 0).sum())
        self.mixed_states = 4000 if self.on_gpu else 100
        executables.wait_for_all()

    @functools.cached_property
    def field(self) -> list[Contender]:
        self.agent.warmup()
        field = [contenders.ours(self.agent), *contenders.peers(self.model, self.on_gpu)]
        gc.freeze()  # Or collecting three frameworks' objects lands on whoever is running.
        return field

    @functools.cached_property
    def quantised(self) -> laya_jax.Agent:
        agent = laya_jax.load(self.model, dtype="int8", cache_dir=self.scratch / "steps")
        agent.warmup()
        return agent

    def rows_of(self, length: int, count: int) -> list[str]:
        return [self.texts.of(length - self.overhead) for _ in range(count)]

    def short_states(self) -> list[Any]:
        if self.short_texts:
            return [each.state for each in read_inputs(self.short_texts)]
        return [self.texts.of(5 + index % 20) for index in range(3080)]

    def requests(self, field: list[Contender], length: int, turns: int = 8) -> dict[str, Any]:
        # On a CPU, threads that spin after a call would slow the next contender, for up to 40 ms.
        warm_ups, block, rest = (20, 100, 0.0) if self.on_gpu else (2, 1, 0.1)
        self.agent.warmup([(1, length)])
        states = self.rows_of(length, warm_ups + turns * block)
        return compare_requests(field, states, warm_ups=warm_ups, block=block, rest=rest)

    def mixed(self, field: list[Contender], turns: int) -> dict[str, Any]:
        batches = [list(self.texts.mixed(self.mixed_states)) for _ in range(1 + turns)]
        return compare_batches(field, batches)

    def prose_texts(self) -> list[str]:
        return [str(each.state) for each in read_inputs(self.prose)] if self.prose else []

    @functools.cached_property
    def multilingual(self) -> Path:
        """A stand-in of that model's shape, with this one's tokenizer."""
        folder, tokenizer = self.scratch / "multilingual", self.model / "tokenizer/tokenizer.json"
        budgets = {"max_len": 1024, "head_max_len": 256}
        write_standin(folder, MULTILINGUAL_SIZE, tokenizer, settings=budgets)
        return folder

    def new_process(self, **changes: Any) -> cold.Process:
        """One with an empty disk cache."""
        cache = Path(tempfile.mkdtemp(dir=self.scratch))
        return dataclasses.replace(cold.Process(self.model, cache), **changes)

    @property
    def has_laya_cuda(self) -> bool:
        return self.on_gpu and importlib.util.find_spec("laya_cuda") is not None


def first_job(bench: Bench) -> dict[str, Any]:
    def field() -> dict[str, cold.Process]:
        ours = bench.new_process()
        processes = {cold.OURS: ours, "laya-jax, a second process": ours}
        if bench.baseline:
            processes[cold.BASELINE] = bench.new_process(checkout=bench.baseline.resolve())
        if bench.has_laya_cuda:
            processes[cold.LAYA_CUDA] = bench.new_process(contender=cold.LAYA_CUDA)
        return processes

    return _first_jobs(bench, field)


def other_first_jobs(bench: Bench) -> dict[str, Any]:
    def field() -> dict[str, cold.Process]:
        return {
            "laya-jax, int8": bench.new_process(dtype="int8"),
            "laya-jax, two cores": bench.new_process(cores=2),
            "laya-jax, multilingual shape": bench.new_process(model=bench.multilingual),
        }

    return _first_jobs(bench, field)


def _first_jobs(bench: Bench, field: Callable[[], dict[str, cold.Process]]) -> dict[str, Any]:
    """One batch in each of a field of new processes, from the end of `load`."""
    states = list(bench.texts.mixed(30_000 if bench.on_gpu else 20))
    runs = collections.defaultdict(list)
    for _ in range(_COLD_TURNS):
        for name, process in field().items():
            runs[name].append(process.run("job", states, QUESTIONS))
    return {"states": len(states), "runs": runs}


def first_requests(bench: Bench) -> dict[str, Any]:
    """Small calls in a new process: 1,000 requests, a notebook's cells, and calls by a compile."""
    states = list(bench.texts.mixed(1001))
    names = [cold.OURS, cold.LAYA_CUDA] if bench.has_laya_cuda else [cold.OURS]
    requests, notebooks = collections.defaultdict(list), []
    for _ in range(_COLD_TURNS):
        for name in names:
            process = bench.new_process(contender=name)
            requests[name].append(process.run("requests", states, QUESTIONS))
        notebooks.append(bench.new_process().run("notebook", bench.short_states(), QUESTIONS))
    long_then_short = [*bench.rows_of(500, 300), *bench.rows_of(48, 1)]
    beside = bench.new_process().run("beside", long_then_short, QUESTIONS)
    return {"requests": requests, "notebook": notebooks, "beside": beside}


def batch_calls(bench: Bench) -> dict[str, Any]:
    def measure(agent: laya_jax.Agent, size: int) -> dict[str, Any]:
        agent.warmup()
        inputs = (bench.texts, bench.short_states(), bench.prose_texts(), bench.scratch)
        return calls.measure(calls.Calls(agent, *inputs), size)

    found = {"Large": measure(bench.agent, 10_000), "Small": measure(bench.agent, 250)}
    with laya_jax.load(bench.multilingual, cache_dir=bench.scratch / "steps") as multilingual:
        found["Multilingual shape, large"] = measure(multilingual, 10_000)
    return found


def eight_bits(bench: Bench) -> dict[str, Any]:
    bench.agent.warmup()
    short, rng = bench.short_states(), random.Random(0)
    batches = {
        "Dense rows": lambda: bench.rows_of(512, 32 * 40),
        "Mixed batch": lambda: list(bench.texts.mixed(bench.mixed_states)),
        "Short rows": lambda: rng.sample(short, len(short)),
    }
    agents = {agent.backend.dtype: agent for agent in (bench.agent, bench.quantised)}
    return precisions.speeds(agents, bench.rows_of, batches)


def latency(bench: Bench) -> dict[str, Any]:
    return {str(length): bench.requests(bench.field, length) for length in LENGTHS}


def other_requests(bench: Bench) -> dict[str, Any]:
    """Several questions, the multilingual shape, and the kernels of other GPUs."""
    steps, found = bench.scratch / "steps", {}
    quick = [contender for contender in bench.field if contender.name != UPSTREAM]
    for count, length in itertools.product((5, 10), (48, 176)):
        field = [contenders.asking(each, several_questions(count)) for each in quick]
        found[f"{count} questions, {length} tokens each"] = bench.requests(field, length, turns=2)

    multilingual = laya_jax.load(bench.multilingual, cache_dir=steps)
    multilingual.warmup()
    field = [contenders.ours(multilingual)]
    field += [contenders.laya_cuda_on(bench.multilingual)] if bench.has_laya_cuda else []
    for length in LENGTHS:
        found[f"Multilingual shape, {length} tokens"] = bench.requests(field, length, turns=3)

    cudnn = laya_jax.load(bench.model, kernels="cudnn", cache_dir=steps, deterministic=True)
    field = [contenders.ours(cudnn), *quick[1:]]
    for length in (64, 512):
        found[f'`kernels="cudnn"`, {length} tokens'] = bench.requests(field, length, turns=5)
    return found


def prose(bench: Bench) -> dict[str, Any]:
    """Latency on real text, whose rare words cost more to tokenise than the generated ones."""
    if bench.prose is None:
        return {}
    lengths, count = (64, 512), 220
    wanted = [length - bench.overhead for length in lengths for _ in range(count)]
    states = passages(bench.model, bench.prose, wanted)
    return {
        str(length): compare_requests(
            bench.field, list(itertools.islice(states, count)), warm_ups=20, block=100
        )
        for length in lengths
    }


def mixed(bench: Bench) -> dict[str, Any]:
    before = bench.agent.stats
    comparison = bench.mixed(bench.field, turns=3)
    after = bench.agent.stats
    real, padded = after.tokens - before.tokens, after.padded_tokens - before.padded_tokens
    peaks = {contender.name: contender.peak_bytes() for contender in bench.field}
    return comparison | {"padding_share": round(1 - real / padded, 4), "peak_bytes": peaks}


def dense(bench: Bench) -> dict[str, Any]:
    """Rows of 512 tokens: one step of 32 from ids to logits, and 40 such from texts to answers."""
    agent, engine = bench.agent, bench.agent.engine
    agent.warmup()
    prompts = engine.builder.prepare(QUESTIONS).prompts
    rows = engine.builder.rows(bench.rows_of(512, 32), [prompts] * 32)
    steps = []
    for _ in range(30):
        time.sleep(0.05)  # The device is otherwise held back by its power limit, as it is below.
        steps.append(
            round(1e3 * timed(lambda: list(run(engine.runner, [rows], repeatable=True)))[0], 3)
        )
    batches = [bench.rows_of(512, 32 * 40) for _ in range(4)]
    sustained = compare_batches([contenders.ours(agent)], batches)
    return {"step_ms": steps, "sustained": sustained, "matmul_tflops": kernels.matmul_tflops()}


def longest(bench: Bench) -> dict[str, Any]:
    def at_8192(contender: Contender) -> Contender:
        runtime = getattr(contender.runtime, "agent", contender.runtime)
        one = functools.partial(runtime.predict, questions=QUESTIONS, max_len=8192)
        return dataclasses.replace(contender, one=one)

    field = [at_8192(c) for c in bench.field if c.name != contenders.LAYA_CUDA]
    return compare_requests(field, bench.rows_of(8192, 23), warm_ups=3, block=5)


def precision(bench: Bench) -> dict[str, Any]:
    """How far each 16-bit runtime's logits lie from upstream's in float32."""
    states = list(bench.texts.mixed(100))
    upstream = next(c.runtime for c in bench.field if c.name == UPSTREAM)

    def traced() -> np.ndarray:
        return np.array([upstream.trace(state, QUESTIONS).logits[0] for state in states])

    logits = {f"{UPSTREAM}, its default ({upstream.agent.dtype})": traced()}
    upstream.agent.amp_enabled = False
    exact = traced()
    upstream.agent.amp_enabled = True
    others = (
        laya_jax.load(bench.model, dtype=name, token_budget=512, deterministic=True)
        for name in ("bfloat16", "float32")
    )
    for agent in (bench.agent, *others):
        logits[f"laya-jax, {agent.backend.kernels}, {agent.backend.dtype}"] = agent.logits(
            states, QUESTIONS
        ).values
    errors = {name: np.abs(values - exact) for name, values in logits.items()}
    return {name: {"mean": error.mean(), "max": error.max()} for name, error in errors.items()}


def profile(bench: Bench) -> dict[str, Any]:
    bench.agent.warmup()
    jobs = {str(length): bench.rows_of(length, 1) for length in LENGTHS[1:]}
    jobs["32 x 512"] = bench.rows_of(512, 32)
    runs = {name: (bench.agent, states) for name, states in jobs.items()}
    runs |= {f"{name}, int8": (bench.quantised, jobs[name]) for name in ("512", "32 x 512")}
    return {
        name: kernel_microseconds(functools.partial(agent.predict_batch, states, QUESTIONS), 3)
        for name, (agent, states) in runs.items()
    }


def ablated(bench: Bench) -> dict[str, Any]:
    bench.agent.warmup()
    whole = contenders.ours(bench.agent)
    return {
        "64": bench.requests([whole, *ablations.for_requests(bench.model)], 64, turns=3),
        "512": bench.requests([whole, ablations.forgetful(bench.model)], 512, turns=3),
        "mixed": bench.mixed([whole, *ablations.for_batches(bench.model)], turns=1),
    }


def cpu_choices(bench: Bench) -> dict[str, Any]:
    """Each way to run on a CPU, beside upstream. Bfloat16 only where there are instructions."""
    field, exports = contenders.peers(bench.model, on_gpu=False), {}
    agents = [bench.agent]
    if "bf16" in Path("/proc/cpuinfo").read_text():
        field += [contenders.under_autocast(bench.model)] if field else []
        agents += [laya_jax.load(bench.model, dtype="bfloat16", cache_dir=bench.scratch / "steps")]
    for agent in agents:
        agent.warmup([(1, length) for length in range(32, 513, 16)])
        field.append(contenders.ours(agent, f"{contenders.OURS}, {agent.backend.dtype}"))
    for dtype in ("float32", "int8"):
        export = laya_jax.export(bench.agent, bench.scratch / dtype, "onnx", dtype)
        name = f"ONNX, {dtype}"
        field.append(contenders.ours(laya_jax.load(export.folder), name))
        exports[name] = {"bytes": export.bytes}
    gc.freeze()
    requests = {str(length): bench.requests(field, length) for length in LENGTHS}
    batches = [list(bench.texts.mixed(count)) for count in (8, 40, 40, 40)]
    return {"exports": exports, "requests": requests, "mixed": compare_batches(field, batches)}


def stream(bench: Bench) -> list[dict[str, Any]]:
    arguments = [bench.model, bench.scratch / "steps", 100_000]
    command = [sys.executable, "-m", "benchmarks.stream", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def against_baseline(bench: Bench) -> dict[str, Any]:
    if bench.baseline is None:
        return {}

    def requests(length: int, turns: int, calls: int) -> baseline.Job:
        states = [[[text] for text in bench.rows_of(length, calls)] for _ in range(turns)]
        return baseline.Job([(1, length)], states, pairs=3 if bench.on_gpu else 1)

    turns, calls = (12, 100) if bench.on_gpu else (9, 1)
    jobs = {f"{length} tokens": requests(length, turns, calls) for length in LENGTHS}
    if not bench.on_gpu:
        jobs["4,096 tokens"] = requests(4096, 3, 1)
    turns, states = (9, 4000) if bench.on_gpu else (3, 20)
    batches = [[list(bench.texts.mixed(states))] for _ in range(turns)]
    shapes = None if bench.on_gpu else [(1, length) for length in range(32, 513, 16)]
    jobs[f"Mixed batch of {states:,}"] = baseline.Job(shapes, batches)
    return baseline.measure(bench.baseline, bench.model, jobs, QUESTIONS)


SECTIONS: dict[str, Callable[[Bench], Any]] = {
    "first_job": first_job,
    "other_first_jobs": other_first_jobs,
    "first_requests": first_requests,
    # Before the contenders are loaded, which freezes the collector's objects.
    "host": lambda bench: host.measure(bench.short_states()),
    "calls": batch_calls,
    "eight_bits": eight_bits,
    "outliers": lambda bench: precisions.errors(bench.model, bench.scratch, bench.texts),
    "latency": latency,
    "other_requests": other_requests,
    "prose": prose,
    "mixed": mixed,
    "dense": dense,
    "longest": longest,
    "precision": precision,
    "ablations": ablated,
    "check": lambda bench: check.measure(bench.model, bench.texts),
    # The profiler slows later launches, so only other processes' sections follow it.
    "profile": profile,
    "kernels": lambda bench: kernels.measure(bench.agent.backend),
    "baseline": against_baseline,
    "stream": stream,
    "training": lambda bench: training.measure(bench.model),
    "frozen_encoder": lambda bench: frozen_encoder.measure(bench.model),
    "serving": lambda bench: serving.measure(bench.model, bench.texts, bench.scratch / "steps"),
    "cpu_choices": cpu_choices,
    "refit": lambda bench: refit.measure(),
}
_ONLY_ON_A_CPU = ("refit", "frozen_encoder", "cpu_choices")
ON_A_GPU = tuple(name for name in SECTIONS if name not in _ONLY_ON_A_CPU)
ON_A_CPU = ("first_job", "latency", "mixed", "baseline", *_ONLY_ON_A_CPU)
