"""A checkpoint on a device: from states and questions to finite logits, and to answers."""

import collections
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from laya_jax._util.files import StrPath
from laya_jax.checkpoints.checkpoint import Checkpoint
from laya_jax.checkpoints.tensors import abstract_model, build_model
from laya_jax.errors import ArgumentError, DeviceMemoryError, NonFiniteError, brief, require_count
from laya_jax.inference.blanks import AS_NEEDED, Blanks
from laya_jax.inference.decoding import decode
from laya_jax.inference.results import Result
from laya_jax.kernels.backend import choose_backend
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.chunks import Chunk, Outputs, Work, tokenised
from laya_jax.prompt.prompts import MAX_LEN
from laya_jax.prompt.rows import RowBuilder, Rows
from laya_jax.runtime.buckets import LENGTHS, Sizes, best_bucket, default_ladder
from laya_jax.runtime.devices import Placement, when_out_of_memory
from laya_jax.runtime.runner import Runner


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        dtype: DTypeLike,
        kernels: str,
        token_budget: int | None,
        cache_dir: StrPath | None,
        deterministic: bool,
    ) -> None:
        if token_budget is not None:
            token_budget = require_count("token_budget", token_budget)
        config, device = checkpoint.config, placement.devices[0]
        self.builder = RowBuilder(checkpoint.tokenizer, config.option_layout, checkpoint.budget)
        backend = choose_backend(
            kernels, dtype, device, head_dims=config.head_dims, mlp_width=config.mlp_width
        )
        ladder = default_ladder(
            device.platform,
            backend.ops.skips_masked_blocks,
            checkpoint.budget.max_len,
            token_budget,
            len(placement.devices),
            waits=deterministic,
        )
        build = functools.partial(build_model, config, checkpoint.weights.tensors, backend, device)
        no_room = f"{device} has no memory for the weights; free some, or pass device='cpu'"
        with ThreadPoolExecutor(1) as pool, when_out_of_memory(lambda: DeviceMemoryError(no_room)):
            digest = pool.submit(checkpoint.digest)  # Beside the upload, so that it adds no wait.
            abstract = abstract_model(config, backend)
            self.runner = Runner(abstract, build, placement, ladder, cache_dir, deterministic)
        self.digest = digest.result()

    def run(
        self,
        work: Work,
        max_rows: int | None = None,
        job_tokens: int | None = None,
        may_pause: bool = False,
        cut_every: int | None = None,
    ) -> Iterator[tuple[Chunk, Outputs]]:
        """The work in chunks, in order, each with its logits. It is drawn a few steps ahead.

        A chunk ends after each multiple of `cut_every` states. `Runner.run` takes the others.
        """
        running: collections.deque[Chunk] = collections.deque()
        step_tokens = self.runner.ladder.batched[-1].tokens

        def rows() -> Iterator[Rows]:
            for chunk in tokenised(self.builder, work, step_tokens, cut_every):
                running.append(chunk)
                yield chunk.rows

        done = 0
        for outputs in self.runner.run(rows(), max_rows, job_tokens, may_pause):
            chunk = running.popleft()
            if not outputs.is_finite:
                yield from self._rerun_non_finite(chunk, outputs, done)
            yield chunk, outputs
            done += len(chunk.states)

    def answer(
        self, work: Work, batch_size: int | None, rows_each: int, blanks: Blanks = AS_NEEDED
    ) -> Iterator[Result]:
        """Each state's result, in steps of at most `batch_size` states of `rows_each` rows.

        A caller who keeps all the results passes `blanks` for them.
        """
        unlimited = batch_size is None or (isinstance(batch_size, int) and batch_size <= 0)
        max_rows = None if unlimited else require_count("batch_size", batch_size) * rows_each
        chunks = self.run(work, max_rows, may_pause=blanks is not AS_NEEDED)
        return (result for chunk, outputs in chunks for result in decode(chunk, outputs, blanks))

    def warm_up(self, shapes: Iterable[Sequence[int]] | None) -> float:
        start, ladder = time.perf_counter(), self.runner.ladder
        if shapes is None:
            longest = best_bucket(Sizes([self.builder.budget.max_len], [1]), ladder)
            # Up to 1,024 tokens, a CPU's finer lengths save too little to be waited for.
            lengths = {*LENGTHS, longest.length, ladder.batched[-1].length}
            usual = (b for b in ladder.buckets if b in ladder.batched or b <= longest)
            buckets = [
                bucket for bucket in usual if bucket.length in lengths or bucket.length > 1024
            ]
        else:
            listed = shapes if isinstance(shapes, Iterable) else [shapes]
            buckets = list({best_bucket(_rows_of(shape), ladder) for shape in listed})
        self.runner.warm_up(buckets)
        return time.perf_counter() - start

    def replace_model(self, model: DecisionModel) -> None:
        config = self.runner.model.config
        if not isinstance(model, DecisionModel) or (
            (model.config.option_layout, model.config.vocab_size)
            != (config.option_layout, config.vocab_size)
        ):
            raise ArgumentError(
                "agent.model takes a DecisionModel of the same vocabulary and option layout"
            )
        self.runner.set_model(model)
        self.runner.acquire_model()

    def _rerun_non_finite(
        self, chunk: Chunk, outputs: Outputs, first_state: int
    ) -> Iterator[tuple[Chunk, Outputs]]:
        """Mend `outputs` in place; or failing that, yield the states before the fault and raise.

        One row's NaN spreads along its line, so the fault may be another's: each runs again alone.
        """
        logits, action_logits, _ = outputs
        edges = [0, *itertools.accumulate(chunk.rows.option_counts)]
        is_sound = np.logical_and.reduceat(np.isfinite(logits), edges[:-1])
        is_sound &= np.isfinite(action_logits).all(1)
        begin = 0
        for state, prepared in enumerate(chunk.prepared):
            for row, question in enumerate(prepared.questions, start=begin):
                if is_sound[row]:
                    continue
                (alone,) = self.runner.run([chunk.rows[row : row + 1]])
                if not alone.is_finite:
                    if state:
                        sound = chunk.states[:state], chunk.prepared[:state], chunk.rows[:begin]
                        yield Chunk(*sound), Outputs(logits[: edges[begin]], action_logits[:begin])
                    raise NonFiniteError(
                        f"the logits for state {first_state + state}, question "
                        f"{brief(question.id)} are not finite: {_why_not_finite(self.runner.model)}"
                    )
                logits[edges[row] : edges[row + 1]], action_logits[row], _ = alone
            begin += len(prepared.questions)


def _why_not_finite(model: DecisionModel) -> str:
    damaged = [
        ".".join(map(str, path))
        for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))
        if not jnp.isfinite(param.get_value()).all()
    ]
    dtype = model.backend.float_dtype
    if damaged:
        return f"the weights {brief(damaged)} hold NaN or infinity in {dtype}"
    advice = "; load with dtype='bfloat16' or 'float32'" * (dtype == "float16")
    return f"a value overflowed {dtype}{advice}"


def _rows_of(shape: Sequence[int]) -> Sizes:
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise ArgumentError(f"warmup takes a list of (rows, tokens) pairs, not of {brief(shape)}")
    rows, tokens = require_count("rows", shape[0]), require_count("tokens", shape[1])
    count = min(rows, MAX_LEN)
    return Sizes([min(tokens, MAX_LEN)] * count, [1] * count)
