"""Tables from saved samples.

python -m benchmarks.report benchmarks/results/h100.json
"""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

OURS = "laya-jax"
# The full-size model's needs, and what an H100 was measured to deliver.
WEIGHT_BYTES, FLOPS_PER_TOKEN = 739e6, 0.74e9
H100_BYTES_PER_SECOND, H100_FLOPS = 3.0e12, 798e12
_OWN_KERNELS = ("project", "attention", "read_", "quantise")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def tokens_per_second(comparison: dict[str, Any], name: str) -> float:
    return float(
        np.median(np.divide(comparison["tokens"], comparison["contenders"][name]["seconds"]))
    )


def spread(values: Any, form: str, unit: str = "") -> str:
    """The median, with the least and the greatest."""
    low, middle, high = (format(value, form) for value in np.percentile(values, [0, 50, 100]))
    return f"{middle}{unit} ({low} to {high})"


def rates(comparison: dict[str, Any], name: str) -> str:
    """A contender's tokens a second, with their range."""
    each = np.divide(comparison["tokens"], comparison["contenders"][name]["seconds"])
    return spread(each / 1e3, ",.0f", "k") if each.min() > 1e4 else spread(each, ",.0f")


def _column(runs: Iterable[dict[str, Any]], key: str) -> list[Any]:
    return [run[key] for run in runs]


class Report:
    """One method for each section. It returns Markdown, and its docstring says how that was run."""

    def __init__(self, samples: dict[str, Any]) -> None:
        self.on_h100 = "H100" in samples["environment"]["device"]

    def share(self, tokens: float, seconds: float) -> str:
        """Of the hardware limit: the time to read the weights once or to multiply, if longer."""
        floor = max(WEIGHT_BYTES / H100_BYTES_PER_SECOND, tokens * FLOPS_PER_TOKEN / H100_FLOPS)
        return f"{floor / seconds:.0%}" if self.on_h100 else "-"

    def environment(self, values: dict[str, Any]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in values["versions"].items())
        return f"{values['date']}. Device: {values['device']}. Host: {values['host']}.\n{versions}."

    def first_job(self, values: dict[str, Any]) -> str:
        """One `predict_batch` of mixed states, of about 100 tokens each, in a new process.

        The settings are the defaults, and the disk cache is empty except in a second process. Times
        count from the end of `load`, and are medians of three. The baseline is laya-jax 0.1.
        """
        rows = [
            [
                name,
                spread(_column(runs, "load_s"), ".1f"),
                spread(_column(runs, "seconds"), ".1f"),
                max(run["stats"]["compiles"] for run in runs) if "stats" in runs[0] else "-",
            ]
            for name, runs in values["runs"].items()
        ]
        title = f"{values['states']:,} states"
        return table([title, "`load`, s", "The job, s (range)", "Compiles"], rows)

    other_first_jobs = first_job

    def first_requests(self, values: dict[str, Any]) -> str:
        """New processes, as medians of three, and then calls beside a compile.

        The first table is of `predict` calls on mixed states. The second is a notebook's cells, on
        Banking77's 3,080 test texts. The third is of requests of 500 tokens while three other steps
        compile, and afterwards.
        """
        requests = [
            [name, *(spread(_column(runs, key), ".2f") for key in ("load_s", "first_s", "seconds"))]
            for name, runs in values["requests"].items()
        ]
        notebooks = values["notebook"]
        cells = [f"{seconds:.2f}" for seconds in np.median(_column(notebooks, "cells_s"), axis=0)]
        cells += [spread(_column(notebooks, key), ".2f") for key in ("seconds", "explain_s")]
        titles = ["One request", "A longer one", "20 texts", "100 texts", "All texts"]
        usual, beside = np.median(values["beside"]["after_s"]), []
        for name, key in (("While a step compiles", "beside_s"), ("Afterwards", "after_s")):
            seconds = np.array(values["beside"][key])
            milliseconds = [f"{1e3 * each:.2f}" for each in np.percentile(seconds, [50, 99, 100])]
            beside.append([name, len(seconds), *milliseconds, (seconds > 1.3 * usual).sum()])
        tables = [
            table(["", "`load`, s", "The first answer, s", "The next 1,000, s"], requests),
            table(["", *titles, "All five (range)", "Then `explain`"], [["Seconds", *cells]]),
            table(["ms", "Calls", "p50", "p99", "Slowest", "Over 1.3 times the usual"], beside),
        ]
        return "\n\n".join(tables)

    def calls(self, sizes: dict[str, Any]) -> str:
        """Each call warm, from its input to its result, three times on new inputs.

        A large call has about 10,000 short texts' worth of work, and a small one 250. Short texts
        are Banking77's, and prose is EmoBank's (Buechel and Hahn, 2017). The multilingual shape has
        the English tokenizer. Own questions have four new options for each row, and the tournament
        and the shortlist 77 labels. `evaluate` reads a CSV file and computes the whole report.
        `predict_long` is called for each document of about 6,000 tokens. The commands are handed a
        warm agent.
        """
        columns = []
        for calls in sizes.values():
            speeds = [np.divide(call["tokens"], call["seconds"]) / 1e3 for call in calls.values()]
            shares = [np.median(speed) / np.median(speeds[0]) for speed in speeds]
            columns.append([spread(speed, ",.0f", "k") for speed in speeds])
            columns.append([f"{share:.0%}" for share in shares])
        header = [title for size in sizes for title in (size, "Of the first")]
        return table(["Tokens/s (range)", *header], zip(calls, *columns, strict=True))

    def latency(self, comparisons: dict[str, Any]) -> str:
        """The whole `predict` call, after warm-ups, with the contenders alternating.

        The words are drawn from the vocabulary by Zipf's law, which suits our word cache. The
        section `prose` has EmoBank's passages instead.
        """
        rows = []
        for length, entries in comparisons.items():
            for name, entry in entries.items():
                ms = entry["ms"]
                cells = [f"{value:.2f}" for value in np.percentile(ms, [50, 90, 95, 99])]
                ratio = np.median(entries[OURS]["ms"]) / np.median(ms)
                rate, share = 1e3 / np.mean(ms), self.share(int(length), np.median(ms) / 1e3)
                rows.append([name, length, len(ms), *cells, f"{rate:.4g}", share, f"{ratio:.2f}"])
        header = ["ms", "Tokens", "n", "p50", "p90", "p95", "p99", "Requests/s", "Of limit"]
        return table([*header, "Our p50 over it"], rows)

    def other_requests(self, comparisons: dict[str, Any]) -> str:
        """As `latency`, with 200 to 500 calls each. cuDNN is what other NVIDIA cards get."""
        rows = []
        for title, entries in comparisons.items():
            ours, *others = (np.percentile(entry["ms"], [50, 99]) for entry in entries.values())
            peer = [f"{others[0][0]:.2f}", f"{ours[0] / others[0][0]:.2f}"] if others else ["-"] * 2
            rows.append([title, *(f"{ms:.2f}" for ms in ours), *peer])
        return table(["ms", "p50", "p99", "laya-cuda's p50", "Our p50 over it"], rows)

    def prose(self, comparisons: dict[str, Any]) -> str:
        """As `latency`, on EmoBank's passages."""
        return self.latency(comparisons)

    def longest(self, entries: dict[str, Any]) -> str:
        return self.latency({"8192": entries})

    def mixed(self, comparison: dict[str, Any]) -> str:
        """`predict_batch` on states of lognormal(4.0, 0.9) words, clipped to 5 to 480.

        That is about 100 tokens a row. It counts real tokens, as the median of three batches.
        Upstream sorts by length, and laya-cuda uses its `BatchEngine`.
        """
        rows = []
        for name, entry in comparison["contenders"].items():
            rate, peak = tokens_per_second(comparison, name), comparison["peak_bytes"][name]
            rows.append(
                [
                    name,
                    f"{rate:,.0f}",
                    f"{comparison['states'] / np.median(entry['seconds']):,.1f}",
                    self.share(rate, 1),
                    f"{tokens_per_second(comparison, OURS) / rate:.2f}",
                    f"{peak / 1e9:.1f} GB" if peak else "-",
                ]
            )
        header = ["", "Tokens/s", "Requests/s", "Of limit", "Ours over it", "Peak device memory"]
        return (
            f"{table(header, rows)}\n\nPadding was {comparison['padding_share']:.1%} of our tokens."
        )

    def dense(self, values: dict[str, Any]) -> str:
        """Rows of 512 tokens. The single step is timed after a pause, below the power limit."""
        speeds = {
            "One step, ids to logits": 32 * 512e3 / np.median(values["step_ms"]),
            "40 steps, texts to answers": tokens_per_second(values["sustained"], OURS),
        }
        rows = [[name, f"{rate:,.0f}", self.share(rate, 1)] for name, rate in speeds.items()]
        burst, sustained = values["matmul_tflops"].values()
        ceiling = (
            f"A lone 8192³ product ran at {burst} TFLOP/s in a burst and {sustained} sustained."
        )
        return f"{table(['32 x 512', 'Tokens/s', 'Of limit'], rows)}\n\n{ceiling}"

    def host(self, values: dict[str, Any]) -> str:
        """The demo model costs the device next to nothing, so this is all the host can feed it."""
        rows = [
            [
                f"`{name}`",
                spread(np.divide(values["rows"], call["seconds"]), ",.0f"),
                spread(np.divide(values["tokens"] / 1e3, call["seconds"]), ",.0f", "k"),
                sum(call["full_collections"]),
            ]
            for name, call in values["calls"].items()
        ]
        header = [f"Demo model, {values['rows']:,} rows", "Rows/s (range)", "Tokens/s (range)"]
        return table([*header, "Full collections"], rows)

    def precision(self, errors: dict[str, Any]) -> str:
        """The distance from float32, with random weights.

        The section `precision` is against upstream, over 100 rows. `outliers` is against the CPU,
        over 24 rows of a stand-in that has the large channels measured in ModernBERT-large.
        """
        rows = [
            [name, f"{error['mean']:.1e}", f"{error['max']:.1e}"] for name, error in errors.items()
        ]
        return table(["Logit error", "Mean", "Largest"], rows)

    outliers = precision

    def eight_bits(self, values: dict[str, Any]) -> str:
        """One agent in each precision. Times are medians of 500, and rates of five batches."""
        requests, batches = values["requests"], values["batches"]
        rows = [
            [name]
            + [f"{np.median(entries[name]['ms']):.2f}" for entries in requests.values()]
            + [rates(comparison, name) for comparison in batches.values()]
            for name in requests["64"]
        ]
        header = [f"{length} tokens, ms" for length in requests]
        return table(["", *header, *(f"{name}, tokens/s (range)" for name in batches)], rows)

    def cpu_choices(self, values: dict[str, Any]) -> str:
        """How many times as quick as upstream in float32 each is, with the range.

        These are medians of eight requests, or of three batches of 40, taken in turn. From version
        0.2, each request follows a pause of 0.1 s.
        """
        mixed = values["mixed"]["contenders"]
        jobs = {
            f"{length} tokens": {name: entry["ms"] for name, entry in entries.items()}
            for length, entries in values["requests"].items()
        }
        jobs["Mixed batch"] = {
            name: np.multiply(entry["seconds"], 1e3) for name, entry in mixed.items()
        }
        upstream, *others = mixed
        rows = [[f"{upstream}, ms", *(f"{np.median(ms[upstream]):,.0f}" for ms in jobs.values())]]
        for name in others:
            ratios = (np.divide(ms[upstream], ms[name]) for ms in jobs.values())
            rows.append([name, *(spread(ratio, ".2f") for ratio in ratios)])
        return table(["", *jobs], rows)

    def baseline(self, jobs: dict[str, Any]) -> str:
        """This version beside laya-jax 0.1, alternating on the same texts.

        On a GPU, the turns of single requests are shared among three processes of each.
        """
        rows = []
        for title, job in jobs.items():
            before, now = (np.median(job[name], axis=1) for name in ("baseline", "this"))
            medians = (
                f"{1e3 * np.median(turns):,.{2 if now[0] < 0.1 else 0}f}" for turns in (before, now)
            )
            rows.append([title, len(now), *medians, spread(before / now, ".2f")])
        return table(["", "Turns", "Baseline, ms", "This, ms", "Times as quick (range)"], rows)

    def check(self, values: dict[str, Any]) -> str:
        """Each backend's largest error in a logit, against float32 on the CPU, and its speed."""
        rows = []
        for name, errors in values["errors"].items():
            speeds = ["-"] * 3
            if passed := values["passed"][name]:
                speeds = [f"{np.median(values['request'][name]['ms']):.2f}"]
                speeds += [rates(values[job], name) for job in ("dense", "mixed")]
            cells = (f"{error:.1e}" for error in errors.values())
            rows.append([name, "passed" if passed else "FAILED", *cells, *speeds])
        header = ["Backend", "Check", "Error, sequential", "Error, parallel", "64 tokens, ms"]
        return table([*header, "Dense, tokens/s (range)", "Mixed, tokens/s (range)"], rows)

    def stream(self, marks: list[dict[str, Any]]) -> str:
        sizes = ("host_bytes", "device_peak_bytes")
        rows = [
            [f"{mark['states']:,}", f"{mark['seconds']:.2f}"]
            + [f"{(mark[size] or 0) / 1e6:,.0f}" for size in sizes]
            for mark in (marks[0], marks[4], marks[-1])
        ]
        return table(["States", "Seconds", "Host, MB", "Device peak, MB"], rows)

    def training(self, runs: dict[str, Any]) -> str:
        """RLCD on 1,280 rows of mixed length, 64 to an update, each in a process of its own.

        The second epoch is timed, once. Upstream has settings that are several times quicker than
        its defaults. Any cap is on JAX's memory pool.
        """
        tokens = next(run["tokens"] for run in runs.values() if "tokens" in run)
        rows = [
            [
                *(name, f"{tokens / run['second_s']:,.0f}"),
                f"{run['second_s'] / runs[OURS]['second_s']:.1f}",
                *(f"{run['peak_bytes'] / 1e9:.1f}", f"{run['first_s']:.0f}"),
            ]
            for name, run in runs.items()
        ]
        return table(
            ["", "Tokens/s", "Ours over it", "Peak GB", "To the first epoch's end, s"], rows
        )

    def frozen_encoder(self, values: dict[str, Any]) -> str:
        """Training the head alone, once, with loading, compiling and saving."""
        one = values["runs"][0]
        rows = [
            [
                *(run["epochs"], f"{run['seconds']:.0f}", f"{run['seconds'] / one['seconds']:.2f}"),
                f"{run['cpu_seconds']:.0f}",
                f"{run['cpu_seconds'] / one['cpu_seconds']:.2f}",
            ]
            for run in values["runs"]
        ]
        title = f"Epochs of {values['rows']} rows"
        return table([title, "Whole call, s", "Over one epoch", "CPU time, s", "Over one"], rows)

    def serving(self, servers: dict[str, Any]) -> str:
        """Clients on loopback each send one mixed-length request after another, thrice for 3 s."""
        rows = [
            [
                name,
                spread([run["answered"] / run["seconds"] for run in runs], ",.0f"),
                *(f"{np.median(_column(runs, key)):,.0f}" for key in ("p50_ms", "p99_ms")),
                f"{runs[-1]['resident_bytes'] / 1e6:,.0f}",
            ]
            for name, runs in servers.items()
        ]
        header = ["64 clients", "Requests/s (range)", "p50, ms", "p99, ms", "Resident MB"]
        return table(header, rows)

    def refit(self, cases: list[dict[str, Any]]) -> str:
        """Each case in a new process. Its second call has seven rows fewer.

        The planted temperature is 2.5. For `calibrate`, which is the default search, each option
        has a planted bias too.
        """
        rows = [
            [
                f"`{case['fitter']}`",
                f"{case['rows']:,}",
                case["options"],
                f"{case['first_s']:.2f}",
                f"{case['again_s']:.2f}",
                f"{case['peak_bytes'] / 1e6:,.0f}",
                f"{case['temperature']:.3f}",
            ]
            for case in cases
        ]
        return table(
            ["", "Rows", "Options", "First call, s", "A new size, s", "Added MB", "T"], rows
        )

    def ablations(self, values: dict[str, Any]) -> str:
        """Each row takes one optimisation away."""
        mixed = values["mixed"]
        columns = {
            f"p50 at {n} tokens, ms": {k: f"{np.median(v['ms']):.2f}" for k, v in values[n].items()}
            for n in ("64", "512")
        }
        speeds = {name: f"{tokens_per_second(mixed, name):,.0f}" for name in mixed["contenders"]}
        columns["Mixed batch, tokens/s"] = speeds
        rows = [
            [name, *(c.get(name, "-") for c in columns.values())] for name in values["64"] | speeds
        ]
        return table(["", *columns], rows)

    def profile(self, jobs: dict[str, dict[str, float]]) -> str:
        """Kernel time on the device, from the profiler."""
        own = sorted(
            {name for job in jobs.values() for name in job if name.startswith(_OWN_KERNELS)}
        )
        groups: dict[str, Callable[[str], bool]] = {f"`{name}`": name.__eq__ for name in own}
        groups |= {"XLA's kernels and copies": lambda name: name not in own, "All": bool}
        rows = [
            [
                title,
                *(
                    f"{sum(us for name, us in job.items() if has(name)):,.0f}"
                    for job in jobs.values()
                ),
            ]
            for title, has in groups.items()
        ]
        return table(["µs in a call", *jobs], rows)

    def kernels(self, ops: dict[str, dict[str, float]]) -> str:
        """Device time of each op alone, with its weights in the cache.

        For local and packed rows cuDNN is given the same mask. Its own form is the nearest work
        that it can skip by itself.
        """
        kinds = list(dict.fromkeys(kind for times in ops.values() for kind in times))
        rows = [[op, *(times.get(kind, "-") for kind in kinds)] for op, times in ops.items()]
        return table(["µs", *kinds], rows)


def markdown(samples: dict[str, Any]) -> str:
    report, parts = Report(samples), []
    for name, part in samples.items():
        section = getattr(report, name)
        parts += [f"### {name}", inspect.getdoc(section), section(part)]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
