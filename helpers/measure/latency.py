"""From each request's timings to percentiles, goodput and a verdict. `docs/load.md` defines every figure."""

import math
import numbers
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from engines.errors import CourseError

PERCENTILES = (50, 95, 99)
VALUES_BEYOND = 5  # a percentile is trusted once at least so many values lie above it
KEEPING_UP = 0.9  # replies must begin at this share of the arrival rate, or else the queue is growing
TREND_REQUESTS = 30  # with fewer, a growing queue cannot be told from chance
LATE_MS = 20  # a request that left the client this late says more about the client than about the server
Timing = dict[str, Any]  # one request, as `timing_of` returns it


@dataclass(frozen=True)
class SLO:
    """A service-level objective: `percentile` per cent of the requests must keep within each limit."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentile: float = 99

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if not (isinstance(limit, numbers.Real) and 0 < float(limit) < math.inf):
                raise CourseError(f"A {name} of {limit!r} is not possible: give a number of milliseconds above 0.")
        if not (isinstance(self.percentile, numbers.Real) and 50 <= float(self.percentile) < 100):
            raise CourseError(f"A percentile of {self.percentile!r} is no target: give 50 or more, and under 100.")

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in ("ttft_ms", "tpot_ms") if (limit := getattr(self, name)) is not None}

    def __str__(self) -> str:
        limits = [f"p{self.percentile:g} {name[:4].upper()} within {limit:g} ms" for name, limit in self.limits.items()]
        return " and ".join(limits) or "no latency target"


def timing_of(outcome: dict[str, Any], start: float) -> Timing:
    """What is kept of one request. Its clock starts when it was due, so a late client cannot hide a slow server."""
    due = outcome["due"]
    timing = {
        "arrival_s": round(due - start, 4),
        "late_ms": round(1000 * (outcome["sent"] - due), 2),
        "latency_ms": round(1000 * (outcome["ended"] - due), 2),
        "error": outcome["error"],
    }
    if outcome["error"]:
        return timing
    times = 1000 * np.array(outcome["times"])
    decoding_ms = 1000 * outcome["finished"] - times[0]  # the last tokens may have had no text
    return timing | {
        "ttft_ms": round(times[0] - 1000 * due, 2),
        "tpot_ms": round(decoding_ms / (outcome["tokens"] - 1), 3) if outcome["tokens"] > 1 else None,
        "itl_ms": np.diff(times).round(2).tolist(),
        **{name: outcome[name] for name in ("tokens", "has_usage", "prompt_tokens", "cached_tokens")},
    }


def percentile(values: list[float], rank: float) -> float | None:
    """The smallest of the values that `rank` per cent of them do not exceed."""
    return sorted(values)[math.ceil(round(rank * len(values) / 100, 9)) - 1] if values else None


def values_needed(rank: float) -> int:
    return math.ceil(round(100 * VALUES_BEYOND / (100 - rank), 6))


def duration(timings: list[Timing]) -> float:
    """Seconds from the first arrival to the last reply."""
    seconds = max(timing["arrival_s"] + timing["latency_ms"] / 1000 for timing in timings)
    # N arrivals have only N - 1 gaps between them, which would make a short test seem faster than its rate.
    return max(seconds, timings[-1]["arrival_s"] * len(timings) / max(len(timings) - 1, 1))


def summary(timings: list[Timing]) -> dict[str, Any]:
    answered = [timing for timing in timings if not timing["error"]]
    seconds = duration(timings)
    figures: dict[str, Any] = {
        "requests": len(timings),
        "errors": len(timings) - len(answered),
        "seconds": seconds,
        "requests_per_s": len(answered) / seconds,
        "tokens_per_s": sum(timing["tokens"] for timing in answered) / seconds,
    }
    latencies = {
        "ttft": [timing["ttft_ms"] for timing in answered],
        "tpot": [timing["tpot_ms"] for timing in answered if timing["tpot_ms"] is not None],
        "itl": [gap for timing in answered for gap in timing["itl_ms"]],
    }
    for name, values in latencies.items():
        figures |= {f"{name}_p{rank}_ms": percentile(values, rank) for rank in PERCENTILES}
    counted = [timing for timing in answered if timing["prompt_tokens"] and timing["cached_tokens"] is not None]
    prompt_tokens = sum(timing["prompt_tokens"] for timing in counted)
    figures["cached_share"] = sum(timing["cached_tokens"] for timing in counted) / prompt_tokens if counted else None
    return figures


def verdict(timings: list[Timing], slo: SLO) -> dict[str, Any]:
    """The goodput, and every way in which the SLO was missed. A request that failed is past all of its limits."""
    answered = [timing for timing in timings if not timing["error"]]
    allowed = (100 - slo.percentile) / 100 * len(timings) + 1e-9
    errors = len(timings) - len(answered)
    missed = ["errors"] if errors > allowed else []
    good = answered
    for name, limit in slo.limits.items():
        late = sum((timing[name] or 0) > limit for timing in answered)
        if late and late + errors > allowed:
            missed.append(name[:4].upper())
        good = [timing for timing in good if (timing[name] or 0) <= limit]
    if not keeps_up(answered):
        missed.append("growing queue")
    return {"goodput": len(good) / duration(timings), "missed": missed}


def keeps_up(answered: list[Timing]) -> bool:
    """A short test can end before an overloaded server's queue has made anyone late, so look at how it grows."""
    if len(answered) < TREND_REQUESTS:
        return True
    third = len(answered) // 3
    early, late = answered[:third], answered[-third:]
    elapsed_ms = 1000 * (_median(late, "arrival_s") - _median(early, "arrival_s"))
    growth_ms = _median(late, "ttft_ms") - _median(early, "ttft_ms")
    is_a_cluster = growth_ms < _median(early, "latency_ms")  # a few arrivals together delay each other this much
    return is_a_cluster or KEEPING_UP * (elapsed_ms + growth_ms) <= elapsed_ms


def _median(timings: list[Timing], name: str) -> float:
    return float(np.median([timing[name] for timing in timings]))


def client_was_bottleneck(timings: list[Timing], client_busy: float) -> bool:
    return client_busy > 0.9 or (percentile([timing["late_ms"] for timing in timings], 95) or 0) > LATE_MS


def cautions(point: dict[str, Any], slo: SLO) -> list[str]:
    """What a reader must know before trusting one rate's figures."""
    timings, where = point["timings"], f"At {point['rate']:.3g} requests/s"
    answered = [timing for timing in timings if not timing["error"]]
    said = [
        f"{where}, {count} of {len(timings)} failed: {error}."
        for error, count in Counter(timing["error"] for timing in timings if timing["error"]).most_common(3)
    ]
    if client_was_bottleneck(timings, point["client_busy"]):
        said.append(f"{where}, the client was a bottleneck: the latencies include its own delays.")
    if not all(timing["has_usage"] for timing in answered):
        said.append("The server sent no usage, so each chunk counts as one token, and TPOT may be too high.")
    ranks = sorted({*PERCENTILES, slo.percentile})
    if thin := [rank for rank in ranks if len(answered) < values_needed(rank)]:
        needs = "; ".join(f"a steady p{rank:g} needs {values_needed(rank):,}" for rank in thin)
        said.append(f"Some percentiles rest on too few requests: {needs}.")
    return said
