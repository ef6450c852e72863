import csv
import json
import platform
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import nbformat
import pytest

from engines.errors import CourseError
from engines.models import model_folder
from engines.paths import COURSE
from helpers import race
from helpers.exercises import check
from helpers.measure import results
from helpers.measure.report import Budget, rank, save_report
from helpers.measure.workloads import UserPrompts

AWKWARD = "=<b>王 $x_1$ & co"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [attributes[name] for _, attributes in self.tags for name in names if name in attributes]


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    (path := folder / "$a_1$ & 王.txt").write_text("a secret prompt\nanother\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPS_RESULTS", str(folder / "results"))
        rows = race(["hf+fp32", "mini+fp32", "mini+int8"], UserPrompts(path, 4, 2), "random:tiny", rounds=1)
    return rows, next((folder / "results").glob("*.json"))


def test_the_ranking_drops_each_kind_of_fault_and_prices_the_rest(raced):
    rows = raced[0].iloc[[0] * 6].reset_index(drop=True)
    rows = rows.assign(
        engine=list("abcdef"),
        tokens_per_s=[100, 200, 300, 400, 500, 600],
        passed=[True, True, False, True, True, True],
        ttft_ms=[50, 100, 1, 101, 1, 1],
        user_tokens_per_s=[10, 99, 99, 99, 9, 99],
        perplexity=[None, 20.1, None, None, None, 21],
        reference_perplexity=20,
    )
    ranking = rank(rows, Budget(100, 10, 0.01, price_per_hour=3.6, busy_share=0.5))
    assert list(ranking.verdict.items()) == [
        ("b", "within budget"),
        ("a", "within budget"),
        ("f", "too much quality lost"),
        ("e", "stream too slow"),
        ("d", "first token too late"),
        ("c", "failed its check"),
    ]
    assert list(ranking["cost per million tokens"][:2]) == ["10", "20"]


@pytest.mark.parametrize(
    "figures", [(-1, 1, 1, 1), ("1 s", 1, 1, 1), (1, 1, float("nan"), 1), (1, 1, 1, 1, 0), (1, 1, 2, 1)]
)
def test_an_impossible_budget_is_refused(figures):
    with pytest.raises(CourseError):
        Budget(*figures)


@pytest.mark.filterwarnings("error")
def test_the_report_is_one_file_in_which_names_stay_text(raced, tmp_path):
    page = Page(save_report(raced[0].assign(model=AWKWARD), Budget(1e6, 0, 0.9, 1), tmp_path / "report.html"))
    assert f"Choose {raced[0].sort_values('tokens_per_s').engine.iloc[-1]}" in page.text
    assert page.text.count("$a_1$ & 王.txt") == 2 and AWKWARD in page.text and "secret" not in page.text
    assert "b" not in dict(page.tags) and not page.values("src", "href")
    close = raced[0].assign(slowest=1, fastest=1e9)
    assert "race more rounds" in Page(save_report(close, Budget(1e6, 0, 0.9, 1), tmp_path / "report.html")).text
    assert "No engine meets" in Page(save_report(raced[0], Budget(0, 0, 0.9, 1), tmp_path / "report.html")).text


def test_a_class_is_merged_from_files_as_people_hand_them_in(raced, tps, tmp_path):
    text = raced[1].read_text()
    for learner in (AWKWARD, "Bo"):
        (tmp_path / learner / "results").mkdir(parents=True)
    (tmp_path / AWKWARD / "results" / "a.json").write_text(text)
    (tmp_path / AWKWARD / "results" / "a (1).json").write_text(text)
    (tmp_path / "Di").mkdir()
    (tmp_path / "Bo" / "cut short.json").write_text(text[:99])
    (tmp_path / "Cy.JSON").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    status, _, err = tps("merge", tmp_path)
    assert status == 0 and "cut short.json" in err and "No results from Bo, Di" in err
    with open(tmp_path / "class.csv", encoding="utf-8-sig", newline="") as file:
        merged = {(row["learner"], row["engine"]): float(row["speed"]) for row in csv.DictReader(file)}
    speeds = {result["engine"]: result["tokens_per_s"] for result in json.loads(text)}
    assert merged == {(who, engine): speed for who in (f"'{AWKWARD}", "Cy") for engine, speed in speeds.items()}
    page = Page(tmp_path / "class.html")
    assert f"{AWKWARD} (" in page.text and "b" not in dict(page.tags)
    assert "no result files" in tps("merge", tmp_path / "Bo" / "results")[2]


def test_races_under_different_loads_are_kept_apart(raced, tmp_path, monkeypatch):
    monkeypatch.setenv("TPS_RESULTS", str(tmp_path))
    run = results.read(raced[1])
    results.save(run)
    results.save([result | {"run": "other", "concurrency": 1} for result in run])
    both = results.load_results(results.HERE)
    assert both.groupby("size").engine.count().tolist() == [3, 3]
    with pytest.raises(CourseError, match="one race"):
        rank(both, Budget(1, 1, 0, 1))


def test_results_saved_at_the_same_moment_are_all_kept(raced, tmp_path):
    run = [{key: value for key, value in result.items() if key != "run"} for result in results.read(raced[1])]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: results.save(results.stamped(run, "random:tiny", "cpu", ""), tmp_path), range(40)))
    assert len({results.read(path)[0]["run"] for path in tmp_path.iterdir()}) == 40


def test_progress_remembers_what_was_solved(tps):
    def reply_seconds(first_token_ms, rate, count):
        return first_token_ms / 1000 + (count - 1) / rate

    def overall_speedup(share, speedup):
        return speedup

    for attempt in (reply_seconds, overall_speedup, reply_seconds):
        check(attempt)
    out = tps("progress")[1]
    assert "✓ reply_seconds  ○ overall_speedup" in out and re.search(r"^1 of \d+ solved", out, re.MULTILINE)


def test_a_shared_model_folder_is_used_with_no_download(tiny, tmp_path, monkeypatch):
    (tmp_path / "someone--model").symlink_to(tiny.folder)
    monkeypatch.setenv("TPS_MODELS", str(tmp_path))
    monkeypatch.setattr("engines.models._download", None)
    assert model_folder("someone/model") == tiny.folder


def test_a_bundle_never_overwrites_and_says_which_python_it_is_for(tps, tmp_path):
    for name in ("course.py", ".python-version"):
        (tmp_path / name).write_bytes((COURSE / name).read_bytes())
    assert "already holds files" in tps("bundle", tmp_path)[2]
    for name in ("pins.txt", "pyproject.toml"):
        (tmp_path / name).touch()
    (tmp_path / "wheels").mkdir()
    command = [sys.executable, tmp_path / "course.py"]
    assert "incomplete" in subprocess.run(command, capture_output=True, text=True).stderr
    version, system, machine = sysconfig.get_python_version(), platform.system(), platform.machine()
    for other in (f"3.4 on {system} {machine}", f"{version} on VMS {machine}", f"{version} on {system} vax"):
        (tmp_path / "wheels" / "made-for.txt").write_text(f"Python {other}")
        assert f"is for Python {other}" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_bundle_runs_from_its_own_files(tps, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("helpers.workshop.bundle.download", lambda *_: True)
    monkeypatch.setattr("helpers.workshop.bundle.model_folder", lambda name: tiny.folder)
    assert tps("bundle", tmp_path)[0] == 0
    command = [sys.executable, "-c", "import helpers.cli, engines.paths; print(engines.paths.COURSE)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == str(tmp_path)
    assert not list(tmp_path.glob("notebooks/**/__pycache__")) and not (tmp_path / "work").exists()


def test_every_message_in_the_troubleshooting_page_is_one_that_the_course_prints():
    source = "".join(
        path.read_text(encoding="utf-8")
        for path in [*COURSE.glob("helpers/**/*.py"), *COURSE.glob("engines/**/*.py"), COURSE / "course.py"]
    )
    ours = (COURSE / "docs" / "troubleshooting.md").read_text(encoding="utf-8").partition("## From other programs")[0]
    quoted = re.findall(r"^\| `([^`]+)`", ours, re.MULTILINE)
    assert len(quoted) > 20 and [words for words in quoted if words not in source] == []


def test_an_interrupted_cell_lets_go_of_what_its_functions_held():
    from nbclient import NotebookClient

    cells = [
        "import weakref, torch, helpers; helpers.begin('random:tiny')",
        "def load():\n  global held; model = torch.ones(1); held = weakref.ref(model); raise KeyboardInterrupt\nload()",
        "print(held())",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, allow_errors=True).execute()
    assert notebook.cells[-1].outputs[0].text == "None\n"


def test_no_pin_depends_on_pythons_patch_release_since_a_bundle_serves_them_all():
    assert re.findall(r".*'3\.\d+\.\d+'.*", (COURSE / "pins.txt").read_text()) == []
