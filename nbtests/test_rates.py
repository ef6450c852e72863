"""Load tests at a rate. Each talks only to a server that it started on loopback."""

import json
import random
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from engines.errors import CourseError
from engines.paths import results_folder
from helpers.measure import clients, latency, rates
from helpers.measure.capstone import RATE, rank_servers, save_ranking
from helpers.measure.endpoints import Remote, base_url
from helpers.measure.latency import SLO
from helpers.measure.rate_views import chart_rates, rate_report
from helpers.measure.report import Budget
from helpers.measure.results import HERE, load_results
from helpers.measure.traffic import Traffic, poisson_arrivals

KEY = "sk-made-up-for-this-test"


def chunk(text=None, finish=None, **fields):
    choices = [{"delta": {"role": "assistant", "content": text}, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices} | fields)}\r\n\r\n".encode()


REPLY = [chunk(""), b": ping\n\n", chunk("a"), chunk("b"), chunk("c"), chunk(None, "length")]
USAGE = chunk(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 5})


@contextmanager
def mock_server(gather=1):
    """It does what the last word of a request says. It answers nobody until `gather` requests are open."""
    seen, everyone, over = [], threading.Barrier(gather), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.begin(200, json.dumps({"data": [{"id": "/home/someone/tiny.gguf"}]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.path, self.headers["Authorization"], body))
            everyone.wait(60)
            order = body["messages"][-1]["content"].split()[-1]
            refusal = json.dumps({"error": {"message": f"No room for {self.headers['Authorization']}."}})
            status, parts = {
                "refuse": (429, [refusal.encode()]),
                "redirect": (307, []),
                "cut": (200, REPLY[:3]),
                "stall": (200, REPLY[:3]),
                "fail": (200, [*REPLY[:3], b'data: {"error": "out of memory"}\n\n']),
                "garble": (200, [b"data: [1, 2]\n\n"]),
                "whole": (200, [b"{}"]),
                "uncounted": (200, REPLY),
            }.get(order, (200, [*REPLY, USAGE, b"data: [DONE]\n\n"]))
            self.begin(status, b"".join(parts))
            if order == "stall":
                over.wait(60)

        def begin(self, status, content):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            over.set()
            server.shutdown()


def asking(*texts):
    return [{"messages": [{"role": "user", "content": text}]} for text in texts]


def test_each_way_for_a_server_to_fail_is_named_and_the_rest_are_still_measured(monkeypatch):
    monkeypatch.setenv("TPS_API_KEY", KEY)
    expected = {
        "fine": "",
        "uncounted": "",
        "refuse": "status 429: No room for Bearer [key]",
        "redirect": "status 307: ",
        "cut": "the stream was cut",
        "stall": "the server stalled",
        "fail": "out of memory",
        "garble": "the stream is not in OpenAI's format",
        "whole": "the server streamed no reply",
    }
    with mock_server() as (url, seen):
        outcomes, _ = Remote(url, None, timeout=3).send(asking(*expected), [0.0] * len(expected))
    assert [outcome["error"] for outcome in outcomes] == list(expected.values())
    assert [(outcome["text"], outcome["tokens"], outcome["has_usage"]) for outcome in outcomes[:2]] == [
        ("abc", 5, True),
        ("abc", 3, False),
    ]
    assert {(path, key) for path, key, _ in seen} == {("/v1/chat/completions", f"Bearer {KEY}")}


def test_arrivals_never_wait_for_replies():
    with mock_server(gather=150) as (url, _):
        outcomes, _ = Remote(url, "any", timeout=60).send(asking("fine") * 150, poisson_arrivals(500, 150))
    assert [outcome["error"] for outcome in outcomes] == [""] * 150


def test_however_a_stream_is_cut_into_reads_its_text_is_timed_when_its_line_ends():
    draw, stream = random.Random(0), b"".join([*REPLY, USAGE])
    line_ends = [stream.index(b"\n", stream.index(f'"{text}"'.encode())) for text in "abc"]
    for _ in range(100):
        cuts = [0, *sorted(draw.sample(range(1, len(stream)), 6)), len(stream)]
        parsed = clients.parse([(end, stream[start:end]) for start, end in pairwise(cuts)])
        assert parsed["times"] == [min(cut for cut in cuts if cut > end) for end in line_ends]


def test_the_gaps_between_arrivals_are_exponential_with_the_wanted_mean():
    gaps = np.diff(poisson_arrivals(4, 20_001))
    assert gaps.mean() == pytest.approx(0.25)
    assert np.percentile(gaps, [50, 90, 99]) == pytest.approx(-0.25 * np.log([0.5, 0.1, 0.01]), rel=0.05)


def test_a_percentile_is_numpys_nearest_rank():
    draw = random.Random(0)
    for count in range(1, 250):
        values, rank = [draw.random() for _ in range(count)], draw.choice([50, 95, 99])
        assert latency.percentile(values, rank) == np.percentile(values, rank, method="inverted_cdf")


def timings(ttfts, gap=0.01, errors=0, late=0.0):
    """One request a second, each with 5 tokens."""
    outcomes = [
        {"due": due, "sent": due + late, "ended": due + ttft + 4 * gap, "error": "refused" * (due < errors)}
        | {"times": [due + ttft, due + ttft + gap, due + ttft + 4 * gap], "tokens": 5, "has_usage": True}
        | {"prompt_tokens": 8, "cached_tokens": 2, "finished": due + ttft + 4 * gap}
        for due, ttft in enumerate(ttfts)
    ]
    return [latency.timing_of(outcome, 0) for outcome in outcomes]


def test_the_figures_of_a_case_worked_by_hand():
    case = timings([0.1, 0.2, 0.9, 0.6], gap=0.1, errors=1)
    figures = latency.summary(case)
    assert (figures["errors"], figures["seconds"], figures["tokens_per_s"]) == (1, 4.0, 15 / 4)
    assert (figures["ttft_p50_ms"], figures["ttft_p99_ms"], figures["tpot_p50_ms"]) == (600, 900, 100)
    assert (figures["itl_p50_ms"], figures["itl_p99_ms"], figures["cached_share"]) == (100, 300, 0.25)
    assert latency.verdict(case, SLO(600, 100, percentile=50))["goodput"] == 2 / 4


@pytest.mark.parametrize(
    ("case", "missed"),
    [
        (timings([0.1] * 99 + [0.6]), []),
        (timings([0.1] * 98 + [0.6] * 2), ["TTFT"]),
        (timings([0.1] * 99 + [0.6], errors=1), ["TTFT"]),
        (timings([0.1] * 100, errors=2), ["errors"]),
        (timings([0.1] * 100, gap=0.026), ["TPOT"]),
        (timings([0.1] * 4 + [0.49]), []),
        (timings([0.1] * 3, errors=3), ["errors"]),
    ],
)
def test_the_verdict_at_the_edge_of_the_slo(case, missed):
    assert latency.verdict(case, SLO(500, 25))["missed"] == missed


@pytest.mark.parametrize(("count", "growth", "grows"), [(30, 0.12, True), (30, 0.1, False), (29, 1, False)])
def test_a_queue_that_grows_misses_even_a_loose_target(count, growth, grows):
    case = timings([0.1 + growth * number for number in range(count)])
    assert latency.verdict(case, SLO(60_000))["missed"] == ["growing queue"] * grows


def test_tpot_runs_to_the_last_token_even_if_that_has_no_text():
    reads = [(1.0, chunk("a")), (2.0, chunk("b")), (5.0, chunk(None, "stop")), (9.0, USAGE)]
    outcome = clients.outcome({"due": 0, "sent": 0, "ended": 9, "error": "", "reads": reads})
    assert latency.timing_of(outcome, 0)["tpot_ms"] == 1000


def test_a_search_is_refused_at_once_if_an_idle_server_misses_the_target(tps):
    with mock_server() as (url, _):
        assert "Even an idle server has a TTFT" in tps("load", "--url", url, "--ttft-ms=0.001")[2]


@pytest.mark.parametrize(
    ("count", "late", "busy", "words"),
    [
        (500, 0, 0.1, None),
        (499, 0, 0.1, ": a steady p99 needs 500."),
        (500, 0.03, 0.1, "client"),
        (500, 0, 0.95, "client"),
    ],
)
def test_cautions_name_a_thin_percentile_and_a_slow_client(count, late, busy, words):
    said = latency.cautions({"rate": 1, "timings": timings([0.1] * count, late=late), "client_busy": busy}, SLO(500))
    assert [words in caution for caution in said] == [True] * bool(words)


@pytest.mark.parametrize("limit", [0.1, 0.3, 0.99, 1, 7.7, 150, 1e9])
@pytest.mark.parametrize("first_step", [1.2, 2])
def test_the_search_closes_in_on_the_highest_rate(limit, first_step):
    tried = []
    rates.search(lambda rate: (tried.append(rate), rate <= limit)[1], start=1, lowest=0.2, first_step=first_step)
    met = max((rate for rate in tried if rate <= limit), default=None)
    assert len(set(tried)) == len(tried) <= 13
    assert met is None if limit < 0.25 else min(limit / 1.1, 1000) <= met <= limit


def test_a_chats_turns_come_in_order_share_a_prefix_and_are_never_repeated(tmp_path):
    def chat(name, turns):
        said = [(role, f"{name} {role} {turn}") for turn in range(turns) for role in ("user", "assistant")]
        return {"messages": [{"role": role, "content": text} for role, text in [("system", "Be kind."), *said]]}

    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(chat(*each)) for each in [("a", 3), ("b", 1)]))
    traffic = Traffic(path)
    sent = [body["messages"] for body in traffic.bodies(60)]
    assert {len(messages) for messages in sent} == {2, 4, 6}
    assert len({json.dumps(messages) for messages in sent}) == 60
    for number, messages in enumerate(sent):
        assert messages[0]["content"] == "Be kind." and messages[-1]["role"] == "user"
        assert len(messages) == 2 or messages[:-2] in sent[:number]


def test_the_command_measures_a_url_and_stores_no_key_prompt_or_path(tps, monkeypatch, tmp_path):
    monkeypatch.setenv("TPS_API_KEY", KEY)
    (path := tmp_path / "prompts.txt").write_text("secret fine\nsecret uncounted\nsecret refuse\n")
    with mock_server() as (url, seen):
        options = ["--rate=50", "--requests=9", "--prompts", path, "--allow-eos"]
        status, out, err = tps("load", "--url", url, *options)
    assert status == 0 and "3 of 9 failed: status 429" in out and "no usage" in out and "not reset" in out
    assert all(body["model"].endswith("tiny.gguf") and "ignore_eos" not in body for *_, body in seen)
    (saved,) = (results_folder() / "rates").iterdir()
    assert not any(word in saved.read_text() + out + err for word in (KEY, "secret", "someone"))


def test_a_local_engine_is_measured_saved_and_charted(tps):
    options = ["--rate=40,20", "--requests=6", "--prompt-words=5", "--max-new-tokens=4", "--ttft-ms=60000", "--json"]
    status, out, _ = tps("load", "--engine=mini", "--model=random:tiny", *options)
    (curve,) = rates.read_rate_curves(HERE)
    assert status == 0 and [point | {"source": HERE} for point in json.loads(out)] == curve and load_results(HERE).empty
    assert [(point["rate"], point["errors"], point["prefix_cache"]) for point in curve] == [
        (20, 0, "cold"),
        (40, 0, "cold"),
    ]
    assert [timing["tokens"] for timing in curve[1]["timings"]] == [4] * 6
    assert curve[1]["timings"][0]["cached_tokens"] == 0
    for saved in [curve, *rates.read_rate_curves()]:
        assert "requests/s" in rate_report(saved)
        chart_rates(saved)


def test_an_interrupted_test_keeps_the_rates_that_it_finished(tps, monkeypatch):
    point = rates._point

    def interrupted(endpoint, traffic, slo, rate, count):
        if rate > 50:
            raise KeyboardInterrupt
        return point(endpoint, traffic, slo, rate, count)

    monkeypatch.setattr(rates, "_point", interrupted)
    with mock_server() as (url, _):
        assert tps("load", "--url", url, "--rate=50,60", "--requests=2")[0] == 130
    assert [[each["rate"] for each in curve] for curve in rates.read_rate_curves(HERE)] == [[50]]


@pytest.mark.parametrize(
    "typed", ["http://127.0.0.1:1", "http://127.0.0.1:1/v1/", "http://127.0.0.1:1/v1/chat/completions"]
)
def test_a_url_may_be_typed_in_any_usual_way(typed):
    assert base_url(typed) == "http://127.0.0.1:1/v1"


@pytest.mark.parametrize("typed", ["127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x", "http://me:pw@127.0.0.1:1"])
def test_a_url_that_is_wrong_or_holds_a_secret_is_refused_without_being_repeated(typed):
    with pytest.raises(CourseError) as refusal:
        base_url(typed)
    assert typed not in str(refusal.value)


def test_bad_options_and_a_closed_port_get_one_sentence(tps):
    for options, words in [
        ([], "either --engine or --url"),
        (["--engine=mini", "--rate=fast"], "not a number"),
        (["--engine=mini", "--rate=nan"], "A rate is"),
        (["--engine=mini", "--ttft-ms=0"], "above 0"),
        (["--engine=mini", "--rate=1", "--clients=4"], "are for bursts"),
        (["--engine=mini", "--max-new-tokens=9"], "need --rate"),
    ]:
        status, _, err = tps("load", *options)
        assert status == 1 and words in err and err.count("\n") == 1
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, _, err = tps("load", f"--url=http://127.0.0.1:{unheard.getsockname()[1]}", "--rate=1")
    assert status == 1 and "first request failed (no connection" in err


def test_servers_are_ranked_by_their_highest_rate_unless_their_output_rules_them_out(tmp_path):
    def curve(name, *ttfts):
        about = {"engine": name, "device": "a CPU", "model": "tiny", "size": "$a_1$", "prefix_cache": "cold"}
        cases = {2.0**power: timings([ttft] * 20) for power, ttft in enumerate(ttfts)}
        return [
            about | {"rate": rate, "timings": case, "client_busy": 0} | latency.summary(case)
            for rate, case in cases.items()
        ]

    curves = [
        curve("slow", 0.9),
        curve("fair", 0.1, 0.9, 0.1),  # a rate counts only if every lower one was met too
        curve("broken", 0.1, 0.1, 0.1),
        curve("coarse", 0.1, 0.1, 0.1),
        curve("http://127.0.0.1:1/<b>", 0.1, 0.5, 0.51),
    ]
    checked = pd.DataFrame({"engine": ["slow", "fair", "broken", "coarse"], "passed": [True, True, False, True]})
    checked = checked.assign(perplexity=[None, 20.1, None, 21], reference_perplexity=20)
    budget = Budget(500, 10, 0.01, price_per_hour=3.6, busy_share=0.5)
    ranking = rank_servers(curves, checked, budget)
    assert list(zip(ranking.verdict, ranking[RATE], strict=True)) == [
        ("within budget", 2),
        ("within budget", 1),
        ("failed its check", 4),
        ("too much quality lost", 4),
        ("missed at 1 requests/s", 0),
    ]
    assert list(ranking.iloc[0][["fails at the next rate", "cost per million tokens", "output"]]) == [
        "TTFT",
        "200.00",
        "not checked",
    ]
    page = save_ranking(curves, checked, budget, tmp_path / "page.html").read_text()
    assert "Choose http://127.0.0.1:1/&lt;b&gt;" in page and "<b>" not in page
