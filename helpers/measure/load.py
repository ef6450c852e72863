"""The load curve: the same bursts of requests, put to an engine directly and through the HTTP server."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from engines.adapters import LoadedEngine
from engines.display import status_line
from engines.errors import CourseError
from engines.mini.text import decode, encode_prompt
from engines.models import Model
from engines.protocol import MAX_BATCH, Capacity, Request
from engines.service.server import listening, open_port
from engines.service.worker import Worker
from helpers.measure import charts, results
from helpers.measure.endpoints import Local
from helpers.measure.results import Positive
from helpers.measure.timing import Pass, stream_figures, take_turns, time_pass
from helpers.measure.workloads import Workload, passages

LOAD_FORMAT = 1
FOLDER = "load"  # inside a results folder, apart from the races
SIZES = {"full": (128, 128), "quick": (64, 24)}  # tokens in and out


class StoredPoint(results.Stored):
    note: str
    clients: Positive
    ttft_ms: Positive
    tokens_per_s: Positive
    decode_tokens_per_s: Positive
    direct_ttft_ms: Positive
    direct_tokens_per_s: Positive
    direct_decode_tokens_per_s: Positive
    decode_kept: Positive
    overall_kept: Positive


def conversation(model: Model, number: int, length: int) -> list[dict[str, str]]:
    """About `length` tokens with the template. Each begins with its own number, so a burst shares little."""
    texts, tokenizer = passages(), model.tokenizer
    prose = tokenizer.encode(f"{number}. {texts[number % len(texts)]} {texts[0]}", add_special_tokens=False)
    template = len(encode_prompt(tokenizer, [{"role": "user", "content": ""}]))
    return [{"role": "user", "content": decode(tokenizer, prose[: max(length - template, 8)])}]


def direct(engine: LoadedEngine, chats: list[Any], length: int) -> Pass:
    """A burst of requests, all made at once on a cold prefix cache. The pass's output is their replies' texts."""
    tokenizer = engine.model.tokenizer
    requests = [Request(encode_prompt(tokenizer, chat), length) for chat in chats]
    figures, jobs = time_pass(engine, Workload("burst", "custom", requests, len(requests)))
    return Pass(figures, [decode(tokenizer, job.tokens) for job in jobs])


def served(server: Local, chats: list[Any], length: int) -> Pass:
    """The same burst through the server, timed by its clients."""
    bodies = [{"messages": chat, "max_tokens": length, "ignore_eos": True} for chat in chats]
    replies, _ = server.send(bodies, [0.0] * len(bodies))
    for reply in replies:
        if reply["error"] or reply["tokens"] != length:
            raise CourseError(f"The server ended a reply early ({reply['error']}), so its time is not comparable.")
    token_times = [np.repeat(reply["times"], np.diff([0, *reply["counts"]])).tolist() for reply in replies]
    figures = stream_figures([reply["due"] for reply in replies], token_times)
    # A tiny model's reply may arrive all at once, and then has no decode rate of its own.
    figures["decode_tokens_per_s"] = figures["decode_tokens_per_s"] or figures["tokens_per_s"]
    return Pass(figures, [reply["text"] for reply in replies])


def require_same_text(server: Local, chats: list[Any], length: int) -> None:
    """Speculation in 16 bits can break a near-tie differently from run to run, so it gets a try with each chat."""
    engine = server.worker.engine
    tries = chats if engine.spec.drafter else chats[:1]
    if all(direct(engine, [chat], length).output != served(server, [chat], length).output for chat in tries):
        raise CourseError(f"The server's reply differs from {engine.spec.text}'s own, so its speed does not count.")


def curve_capacity(counts: Sequence[int], size: str) -> Capacity:
    if size not in SIZES or not counts or not all(1 <= count <= MAX_BATCH for count in counts):
        raise CourseError(f"A load curve is 'quick' or 'full', with 1 to {MAX_BATCH} clients: choose within that.")
    return Capacity(max(counts), sum(SIZES[size]) + 64)  # a prompt's length is only roughly as asked


def load_curve(
    engine: LoadedEngine, counts: Sequence[int], size: str = "quick", rounds: int = 1, note: str = ""
) -> list[results.Result]:
    """One result for each number of clients. They all ask at once, in alternating direct and served rounds."""
    worker = Worker(engine, curve_capacity(counts, size))
    prompt_tokens, reply_tokens = SIZES[size]
    chats = (conversation(engine.model, number, prompt_tokens) for number in itertools.count())
    curve = []

    def burst(way: Callable[[list[Any], int], Pass], count: int) -> Pass:
        return way(list(itertools.islice(chats, count)), reply_tokens)

    with status_line() as say, listening(worker, open_port()) as url:
        server = Local(worker, url)
        require_same_text(server, list(itertools.islice(chats, 3)), reply_tokens)
        ways = {"direct": partial(direct, engine), "served": partial(served, server)}
        for count in sorted(set(counts)):
            rivals = [(f"{count} at once, {name}", partial(burst, way, count)) for name, way in ways.items()]
            alone, over_http = (passes[1:] for passes in take_turns(rivals, rounds, say))
            sizes = {"clients": count, "size": size, "prompt_tokens": prompt_tokens, "reply_tokens": reply_tokens}
            curve.append(sizes | _point(alone, over_http))
    return server.stamped(curve, note)


def _point(alone: list[Pass], over_http: list[Pass]) -> results.Result:
    def kept(metric: str) -> float:
        return results.paired_ratio(results.samples(over_http)[metric], results.samples(alone)[metric])

    return {
        "load_format": LOAD_FORMAT,
        **results.medians(over_http),
        **{f"direct_{name}": value for name, value in results.medians(alone).items()},
        "decode_kept": kept("decode_tokens_per_s"),
        "overall_kept": kept("tokens_per_s"),
        "same_text": True,  # or `load_curve` would have stopped
        "samples": {"direct": [timed.figures for timed in alone], "served": [timed.figures for timed in over_http]},
    }


def read_curves(source: str = results.RECORDED) -> list[list[results.Result]]:
    """The newest saved curve of each engine, model, size and device: "recorded", or the learner's ("measured here")."""
    curves = results.read_curves(source, FOLDER, StoredPoint, "load_format", LOAD_FORMAT)
    newest = {tuple(curve[0][name] for name in ("device", "engine", "model", "size")): curve for curve in curves}
    return list(newest.values())


def curve_table(curve: list[results.Result]) -> pd.DataFrame:
    points = pd.DataFrame(curve).set_index("clients")
    shown = {
        "median TTFT, ms": points.ttft_ms.round().astype(int),
        "throughput, tokens/s": points.tokens_per_s.round(1),
        "decode tokens/s": points.decode_tokens_per_s.round(1),
        "per client": (points.decode_tokens_per_s / points.index).round(1),
        "decode rate kept": points.decode_kept.map("{:.1%}".format),
        "throughput kept": points.overall_kept.map("{:.1%}".format),
    }
    return pd.DataFrame(shown)


def chart_curve(curve: list[results.Result]) -> None:
    """TTFT and throughput against the number of clients, headed by where they were measured."""
    points, first, last = pd.DataFrame(curve), curve[0], curve[-1]
    title = (
        f"Clients from {first['clients']} to {last['clients']}: {last['tokens_per_s'] / first['tokens_per_s']:.1f}x "
        f"the throughput, and {last['ttft_ms'] / first['ttft_ms']:.1f}x the TTFT"
    )
    weights = " (random weights: speed only)" if first["model"].startswith("random:") else ""
    lengths = f"{first['prompt_tokens']} tokens in and {first['reply_tokens']} out"
    origin = (
        f"{first.get('source', results.HERE).capitalize()} on {first['device']}\n{first['engine']}, "
        f"{first['model'].rpartition('/')[2]}{weights}, {lengths}"
    )
    origin += "".join(f"\n{line}" for line in textwrap.wrap(first["note"], 120))
    labels = {"tokens_per_s": "throughput, tokens per second", "ttft_ms": "median TTFT, ms"}
    with charts.plain_text_style():
        figure, panels = plt.subplots(1, 2, figsize=(8.5, 3.6))
        for panel, (name, label) in zip(panels, labels.items(), strict=True):
            panel.plot(points.clients, points[name], "o-", color=charts.colour(first["engine"]), label="through HTTP")
            panel.plot(points.clients, points[f"direct_{name}"], "kx--", linewidth=1, label="the engine alone")
            panel.set(xlabel="concurrency (clients at once)", ylabel=label, xticks=points.clients, ylim=(0, None))
        panels[0].legend(loc="lower right")
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=12)
        figure.supxlabel(origin, x=0.01, ha="left", fontsize=9.5)
        charts.show(figure, f"Two line charts. {title}. {origin}.".replace("\n", ", "))
