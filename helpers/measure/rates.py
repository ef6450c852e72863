"""Latency against the rate of arrivals, as a server's clients see it, and the highest rate that meets an SLO."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from engines.adapters import LoadedEngine
from engines.display import status_line
from engines.errors import CourseError
from helpers.measure import latency, results
from helpers.measure.endpoints import TIMEOUT_S, Local, Remote, open_endpoint
from helpers.measure.latency import SLO
from helpers.measure.load import require_same_text
from helpers.measure.results import Positive, Result
from helpers.measure.traffic import Traffic, poisson_arrivals
from helpers.measure.workloads import is_count

RATE_FORMAT = 1
FOLDER = "rates"  # inside a results folder, apart from the races
LOWEST_RATE, HIGHEST_RATE = 0.001, 2000.0  # requests per second
MAX_REQUESTS = 100_000
PRECISION = 1.1  # the search ends once a rate that missed is within this factor of one that did not


class StoredRate(results.Stored):
    rate: Positive
    slo: dict[str, float | None]
    missed: list[str]
    timings: list[dict[str, Any]]


def rate_curve(
    target: str | LoadedEngine,
    traffic: Traffic | None = None,
    slo: SLO | None = None,
    rates: Sequence[float] | None = None,
    *,
    model: str | None = None,
    requests: int = 100,
    seconds: float | None = None,
    until_missed: bool = False,
    concurrency: int | None = None,
    timeout: float = TIMEOUT_S,
    note: str = "",
    found: list[Result] | None = None,
) -> list[Result]:
    """One result for each rate, from the lowest up. Without `rates`, it searches for the highest that meets the SLO.

    `target` is an engine, its name, or a URL. Each rate gets at least `requests` requests, and enough of them to last
    `seconds`, which by default is 20 times one request's latency. `found` is given each result as soon as it exists.
    """
    traffic, slo = traffic or Traffic(), slo or SLO()
    _refuse_impossible(slo, rates, requests)
    curve = [] if found is None else found
    with status_line() as say, open_endpoint(target, traffic, model, timeout, concurrency) as endpoint:
        say("Warming up")
        on_gpu = False
        burst_size = 2
        if isinstance(endpoint, Local):
            chats = [body["messages"] for body in traffic.bodies(3)]
            require_same_text(endpoint, chats, min(traffic.max_new_tokens, 16))
            on_gpu = endpoint.worker.engine.device == "cuda"
            if on_gpu:  # each new size of batch is slow once, and a full batch passes through all of them
                burst_size = endpoint.worker.capacity.requests
        burst = _burst(endpoint, traffic, burst_size)
        alone = [_burst(endpoint, traffic, 1)[0] for _ in range(3 if rates is None else 1)]
        alone_s = alone[-1]["latency_ms"] / 1000
        if rates is None:
            _refuse_hopeless(alone, slo)

        def meets_slo(rate: float) -> bool:
            count = min(max(requests, round(rate * (20 * alone_s if seconds is None else seconds))), MAX_REQUESTS)
            say(f"Sending {count:,} requests at {rate:g} a second, for about {count / rate:,.0f} s")
            (point,) = endpoint.stamped([_point(endpoint, traffic, slo, rate, count)], note)
            curve.append(point | {name: earlier[name] for earlier in curve[:1] for name in ("run", "date")})
            curve.sort(key=lambda point: point["rate"])
            return not point["missed"]

        start = 0.5 / alone_s
        if on_gpu:  # the answer is far above one request per latency, and somewhat below the burst's rate
            start = max(start, 0.7 * len(burst) / max(timing["latency_ms"] / 1000 for timing in burst))
        if rates is None:
            idle = min(0.5 / alone_s, HIGHEST_RATE) / 4.5  # a lower rate could not do better
            search(meets_slo, min(start, HIGHEST_RATE), lowest=idle, first_step=1.2 if on_gpu else 2)
        for rate in sorted(set(rates or [])):
            if not meets_slo(float(rate)) and until_missed:
                break
    return curve


def search(meets_slo: Callable[[float], bool], start: float, lowest: float, first_step: float = 2) -> None:
    """Raise the rate until it misses, or lower it until it does not, and then close in on the boundary."""
    met, missed = 0.0, math.inf
    rate = start
    step = first_step
    while missed > PRECISION * met and lowest < rate <= HIGHEST_RATE:
        rate = float(f"{rate:.3g}")
        if meets_slo(rate):
            met = rate
        else:
            missed = rate
        if missed == math.inf:
            rate = met * step
        elif not met:
            rate = missed / step
        else:
            rate = math.sqrt(met * missed)
        step = min(step * step, 2)


def best_point(curve: list[Result]) -> Result | None:
    """The highest rate that met the SLO, as every lower one did."""
    best = None
    for point in curve:
        if point["missed"]:
            break
        best = point
    return best


def _refuse_impossible(slo: SLO, rates: Sequence[float] | None, requests: int) -> None:
    if rates is None and not slo.limits:
        raise CourseError("A load test needs rates to try, or a limit on TTFT or TPOT to search for: give either.")
    if rates is not None and not (len(rates) and all(map(_is_rate, rates))):
        raise CourseError(f"A rate is {LOWEST_RATE:g} to {HIGHEST_RATE:,g} requests per second: choose within that.")
    if not (is_count(requests) and requests <= MAX_REQUESTS):
        raise CourseError(f"A rate is tested with 1 to {MAX_REQUESTS:,} requests: choose within that.")


def _is_rate(rate: object) -> bool:
    return isinstance(rate, numbers.Real) and LOWEST_RATE <= float(rate) <= HIGHEST_RATE


def _burst(endpoint: Local | Remote, traffic: Traffic, count: int) -> list[latency.Timing]:
    """Send so many requests almost at once, and return the timings of those that were answered."""
    outcomes, _ = endpoint.send(traffic.bodies(count), [index / 500 for index in range(count)])
    if all(outcome["error"] for outcome in outcomes):
        error = outcomes[0]["error"]
        advice = "add --allow-eos" if "ignore_eos" in error else "check the server, its URL and the key"
        raise CourseError(f"The first request failed ({error}): {advice}.")
    return [latency.timing_of(outcome, outcome["due"]) for outcome in outcomes if not outcome["error"]]


def _refuse_hopeless(alone: list[latency.Timing], slo: SLO) -> None:
    """A search would take longest of all to find this out, because its lowest rates are its slowest tests."""
    for name, limit in slo.limits.items():
        if (best := min(timing[name] or 0 for timing in alone)) > limit:
            raise CourseError(
                f"Even an idle server has a {name[:4].upper()} of {best:,.0f} ms, so no rate meets {limit:g} ms: "
                "raise that limit, or try a faster engine."
            )


def _point(endpoint: Local | Remote, traffic: Traffic, slo: SLO, rate: float, count: int) -> Result:
    outcomes, client_busy = endpoint.send(traffic.bodies(count), poisson_arrivals(rate, count))
    timings = [latency.timing_of(outcome, start=outcomes[0]["due"]) for outcome in outcomes]
    return {
        "rate_format": RATE_FORMAT,
        "size": f"{traffic.name}, up to {traffic.max_new_tokens} tokens out",
        "rate": rate,
        "slo": asdict(slo),
        **latency.summary(timings),
        **latency.verdict(timings, slo),
        "client_busy": round(client_busy, 3),
        "timings": timings,
    }


def read_rate_curves(source: str = results.RECORDED) -> list[list[Result]]:
    """Every saved curve, the oldest first: "recorded", or the learner's ("measured here")."""
    return results.read_curves(source, FOLDER, StoredRate, "rate_format", RATE_FORMAT)
