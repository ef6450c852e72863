import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engines.adapters import LoadedEngine
from engines.adapters.sizes import Sizes
from engines.errors import CourseError
from engines.mini import weights
from engines.models import CPU_MODEL, Model
from engines.paths import DATA, results_folder
from engines.protocol import Request
from helpers.measure import decoder_race, harness, results
from helpers.measure.charts import ladder
from helpers.measure.roofline import ceiling
from helpers.measure.timing import Schedule, decode_rate, time_pass
from helpers.measure.workloads import Workload, make_workload


@pytest.fixture(scope="module")
def run():
    return harness.measure(["hf+fp32", "mini+fp32"], ["chat", "mixed"], "random:tiny", quick=True, rounds=2)


def test_results_follow_from_their_samples(run):
    for baseline, result in (run[:2], run[2:]):
        own, base = (entry["samples"][result["metric"]] for entry in (result, baseline))
        assert result["speedup"] == pytest.approx((own[0] / base[0] + own[1] / base[1]) / 2)
        assert result["samples"]["tokens_per_s"][0] == result["new_tokens"] / result["samples"]["seconds"][0]
        assert result["new_tokens"] == baseline["new_tokens"]
        assert result["agreement"]["passed"] and result["agreement"]["top1"] == 1
    assert [result["metric"] for result in run[::2]] == ["decode_tokens_per_s", "tokens_per_s"]


@pytest.mark.parametrize(("free", "order"), [(1e12, "hm" + "hm" + "mh" + "hm"), (6e8, "hhhh" + "mmmm")])
def test_engines_alternate_and_only_those_of_one_heat_are_paired(monkeypatch, free, order):
    seen, speeds = [], {"h": iter([1, 10, 20, 40]), "m": iter([1, 80, 20, 40])}

    def with_made_up_speed(engine, workload):
        seen.append(engine.spec.name[0])
        timed = time_pass(engine, workload)
        timed.figures["decode_tokens_per_s"] = next(speeds[seen[-1]])
        return timed

    monkeypatch.setattr(decoder_race, "time_pass", with_made_up_speed)
    monkeypatch.setattr(decoder_race, "free_memory", lambda device: free)
    run = harness.measure(["hf", "mini"], ["chat"], "random:tiny", quick=True, rounds=3)
    assert "".join(seen) == order
    assert results.table(results.frame(run))["speed-up"]["mini"] == ("1.00x hf" if free > 1e9 else "2.00x hf, unpaired")


def test_a_race_that_cannot_be_saved_still_returns_its_table(monkeypatch, tmp_path, capsys):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TPS_RESULTS", str(tmp_path / "a file" / "results"))
    assert harness.race(["mini"], model="random:tiny", rounds=1).passed.all()
    assert "were not saved" in capsys.readouterr().err.splitlines()[-1]


def test_a_wrong_engine_gets_no_speed_up(monkeypatch, tps):
    rope_frequencies = weights.rope_frequencies
    monkeypatch.setattr(weights, "rope_frequencies", lambda config: (2 * rope_frequencies(config)[0], 1.0))
    status, out, err = tps(
        "bench", "--engine=hf,mini", "--workload=chat", "--model=random:tiny", "--quick", "--rounds=1"
    )
    assert status == 1 and "failed its check" in out and "mini disagrees" in err.splitlines()[-1]


def test_an_interrupt_keeps_earlier_results(run, monkeypatch, tps):
    saved = results.save(run)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(LoadedEngine, "run", interrupt)
    assert tps("bench", "--engine=mini", "--workload=chat", "--model=random:tiny")[0] == 130
    assert list(results_folder().iterdir()) == [saved] and results.read(saved) == run


@pytest.mark.parametrize("seed", range(20))
def test_decode_rate_against_counting_seconds(seed):
    draw = random.Random(seed)
    times = [sorted(draw.sample(range(start, start + 12), draw.randint(2, 6))) for start in draw.sample(range(40), 4)]
    busy = {second for moments in times for second in range(moments[0], moments[-1])}
    assert decode_rate(times) == pytest.approx(sum(len(moments) - 1 for moments in times) / len(busy))


def test_a_schedule_respects_concurrency_and_arrivals():
    requests = [Request([1], 1)] * 3
    schedule = Schedule(Workload("w", "custom", requests, 2))
    first, _ = schedule.take(32)
    assert schedule.take(32) == []
    first.add([5])
    assert len(schedule.take(32)) == 1
    assert len(Schedule(Workload("w", "custom", requests, 3, [0, 0, 3600])).take(32)) == 2


def test_time_in_the_queue_counts_for_an_engine_that_serves_one_at_a_time(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)

    def one_at_a_time(take):
        while jobs := take(1):
            for _ in range(2):
                clock.now += 1
                jobs[0].add([5])

    timed = time_pass(
        SimpleNamespace(run=one_at_a_time, reset_prefix_cache=lambda: None, spec=SimpleNamespace(drafter=None)),
        Workload("w", "custom", [Request([1], 2)] * 5, 3),
    )
    assert (timed.figures["ttft_ms"], timed.figures["user_tokens_per_s"]) == (
        5000,
        1,
    )  # the waits are 1, 3, 5, 5 and 5 s


def test_the_ceiling_shares_weights_but_not_caches():
    sizes, one = (
        Sizes(weights=0, read_per_step=1000, kv_per_token=1),
        Workload("w", "custom", [Request([0] * 90, 20)], 1),
    )
    assert ceiling(one, sizes, 1.1e6) == pytest.approx(1000)
    assert ceiling(replace(one, requests=one.requests * 10), sizes, 1.1e6) == pytest.approx(1000)
    assert ceiling(replace(one, requests=one.requests * 10, concurrency=10), sizes, 1.1e6) == pytest.approx(5500)


@pytest.mark.parametrize("name", ["random:tiny", CPU_MODEL])
@pytest.mark.parametrize(
    ("workload", "shape"), [("chat", (1, 128, 256)), ("batch", (32, 128, 256)), ("long", (1, 4096, 128))]
)
def test_workloads_have_their_stated_sizes(name, workload, shape):
    requests = make_workload(workload, Model(name), quick=False).requests
    assert {(len(requests), len(request.prompt), request.max_new_tokens) for request in requests} == {shape}
    assert len({tuple(request.prompt) for request in requests}) == len(requests)


def test_the_newest_result_of_each_engine_is_loaded_and_charted(run, tmp_path):
    results.save(run)
    results.save(
        [run[1] | {"run": "later", "date": "2999-01-01", "device": r"a $\wrong$ name"}, run[0] | {"date": "2999"}]
    )
    loaded = results.load_results("measured here", workload="chat", engine="hf+fp32")
    assert loaded.date.tolist() == ["2999"]
    ladder(results.load_results(), path=tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["", "[", "[]", "{}", "7", '[{"format": 1}]', '[{"format": "1"}]', "[null]"])
def test_a_broken_results_file_is_named(tmp_path, text):
    (tmp_path / "broken.json").write_text(text)
    with pytest.raises(CourseError, match=r"broken\.json is not a whole results file"):
        results.read(tmp_path / "broken.json")


def test_a_newer_format_asks_for_an_update(tmp_path, run):
    (tmp_path / "new.json").write_text(json.dumps([run[0] | {"format": 2}]))
    with pytest.raises(CourseError, match="newer release"):
        results.read(tmp_path / "new.json")


def test_every_recorded_file_is_one_checked_run():
    runs = [results.read(path) for path in (DATA / "results").glob("*.json")]
    assert runs
    for recorded in runs:
        assert len({result["run"] for result in recorded}) == 1
        assert all(result["agreement"]["passed"] for result in recorded)


def test_a_shape_is_so_many_different_requests_sent_at_once(tiny):
    workload = make_workload(" 40x70x9", tiny, quick=True)
    assert len({tuple(request.prompt) for request in workload.requests}) == workload.concurrency == 40
    assert {(len(request.prompt), request.max_new_tokens) for request in workload.requests} == {(70, 9)}


@pytest.mark.parametrize(
    ("shape", "words"),
    [("0x64x8", "no workload"), ("8x64", "no workload"), ("257x64x8", "at most 256"), ("1x999999999x1", "context")],
)
def test_an_impossible_shape_is_refused(tiny, shape, words):
    with pytest.raises(CourseError, match=words):
        make_workload(shape, tiny, quick=False)
