"""The commands `tps serve` and `tps load`."""

import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import helpers
from engines.errors import CourseError
from engines.paths import results_folder
from helpers.cli.shared import (
    EngineName,
    ModelName,
    Note,
    Output,
    Rounds,
    count,
    count_option,
    follow_rank_zero,
    number,
    print_and_save,
)


def serve(
    engine: EngineName,
    model: ModelName = None,
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    max_length: Annotated[int, count_option("Tokens in a prompt and its reply.")] = 2048,
    concurrency: Annotated[int | None, count_option("Replies at once, up to 256. Default: by device.")] = None,
    queue: Annotated[int, count_option("Requests that may wait.")] = 64,
    interval: Annotated[int, count_option("Tokens in a streamed chunk.")] = 1,
) -> None:
    """Answer OpenAI-style requests on the loopback address."""
    from engines.adapters import LoadedEngine
    from engines.models import Model
    from engines.service.server import listening, open_port
    from engines.service.worker import Worker, capacity_for
    from helpers.parts import prepared

    follow_rank_zero(engine, model)
    spec = prepared(engine)
    with open_port(port) as listener:  # before the wait for the model, in case it is taken
        chosen = Model(model)
        capacity = capacity_for(spec, chosen, max_length, concurrency)
        with LoadedEngine(spec, chosen, capacity) as loaded, contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # a service manager's Ctrl+C
            worker = Worker(loaded, capacity, queue)
            with listening(worker, listener, interval) as url:
                limits = f"{capacity.requests} requests at once, of up to {capacity.length:,} tokens"
                print(f"Serving {chosen.name} on {spec.text} at {url} ({limits}). Ctrl+C stops it.", flush=True)
                worker.run()


def load(
    engine: Annotated[str, Option(help="An engine to put behind the course's server.")] = "",
    url: Annotated[str, Option(help="Or an OpenAI-style server of yours. Its key is read from TPS_API_KEY.")] = "",
    model: ModelName = None,
    rate: Annotated[str, Option(metavar="R,R", help="Requests per second to try, with Poisson arrivals.")] = "",
    ttft_ms: Annotated[float | None, Option(help="A limit on TTFT. Without --rate, finds the highest rate.")] = None,
    tpot_ms: Annotated[float | None, Option(help="A limit on TPOT, likewise.")] = None,
    percentile: Annotated[float, Option(help="The per cent of requests that must keep within each limit.")] = 99,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Your own prompts or multi-turn chats.")] = None,
    prompt_words: Annotated[int, count_option("Without --prompts, words of the course's text in a prompt.")] = 100,
    max_new_tokens: Annotated[int, count_option("Tokens in a reply.")] = 128,
    allow_eos: Annotated[bool, Option("--allow-eos", help="Let replies end early, and send no ignore_eos.")] = False,
    requests: Annotated[int | None, count_option("Requests at each rate. Default: 100, or more at high rates.")] = None,
    concurrency: Annotated[int | None, count_option("Replies at once, as for `tps serve`.")] = None,
    timeout: Annotated[int, count_option("Seconds of silence after which a request has failed.")] = 120,
    clients: Annotated[str, Option(metavar="N,N", help="Sizes of bursts to try. Default: 1,4,16,32.")] = "",
    quick: Annotated[bool, Option("--quick", help="Use shorter prompts and replies in the bursts.")] = False,
    rounds: Rounds = None,
    note: Note = "",
    output: Output = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure a server as its clients see it. With no rate and no limit, compare bursts with the engine alone."""
    if bool(engine) == bool(url):
        raise CourseError("Give either --engine or --url: see `tps load --help`.")
    at_rates = bool(rate) or (ttft_ms, tpot_ms) != (None, None)
    if at_rates and (clients or quick or rounds):
        raise CourseError("--clients, --quick and --rounds are for bursts: with a rate or a limit, leave them out.")
    sized = (percentile, prompt_words, max_new_tokens, timeout) != (99, 100, 128, 120)
    if not at_rates and (url or prompts or allow_eos or requests or concurrency or sized):
        raise CourseError("These options need --rate, or a limit to search for: add --rate, --ttft-ms or --tpot-ms.")
    if url and concurrency:
        raise CourseError("A server at a URL sets its own concurrency: leave out --concurrency.")
    folder = output or results_folder()
    if not at_rates:
        counts = [count(part) for part in (clients or "1,4,16,32").split(",")]
        return load_in_bursts(engine, model, counts, quick, rounds, note, folder, as_json)
    chosen_rates = [number(part) for part in rate.split(",")] if rate else None
    from helpers.measure import endpoints, latency, rate_views, rates, traffic

    if engine:
        follow_rank_zero(engine, model)
    curve: list[Any] = []
    try:
        with contextlib.redirect_stdout(sys.stderr):
            rates.rate_curve(
                engine or endpoints.base_url(url),
                traffic.Traffic(prompts, max_new_tokens, prompt_words, ignore_eos=not allow_eos),
                latency.SLO(ttft_ms, tpot_ms, percentile),
                chosen_rates,
                model=model,
                requests=requests or 100,
                seconds=0 if requests else None,
                concurrency=concurrency,
                timeout=timeout,
                note=note,
                found=curve,
            )
    finally:
        if curve:  # a long test that is interrupted keeps the rates that it has finished
            report = json.dumps(curve) if as_json else rate_views.rate_report(curve)
            print_and_save(report, curve, folder / rates.FOLDER)


def load_in_bursts(
    engine: str,
    model: str | None,
    counts: list[int],
    quick: bool,
    rounds: int | None,
    note: str,
    folder: Path,
    as_json: bool,
) -> None:
    from helpers.measure.load import FOLDER, curve_capacity, curve_table, load_curve
    from helpers.parts import prepared

    follow_rank_zero(engine, model)
    prepared(engine)
    size = "quick" if quick else "full"
    with (
        contextlib.redirect_stdout(sys.stderr),
        helpers.load_engine(engine, model, curve_capacity(counts, size)) as loaded,
    ):
        rounds = rounds or (7 if loaded.device == "cpu" and not quick else 3)
        curve = load_curve(loaded, counts, size, rounds, note)
    print_and_save(json.dumps(curve) if as_json else curve_table(curve).to_string(), curve, folder / FOLDER)
