"""The class chart and the ranked report, on recorded results."""

import csv
import json
import re
import shutil

import matplotlib.pyplot as plt
import pytest

from engines.errors import CourseError
from engines.mine import files
from engines.mine.parts import STAGES
from engines.paths import DATA
from helpers.measure import results
from helpers.measure.charts import ladder_figure
from helpers.measure.report import Budget, rank, save_report
from helpers.workshop.classroom import class_chart, merge, read_class

NAMES = ["Maria de los Angeles Garcia", "Maria de los Angeles Gomez"]
LENIENT = Budget(1e9, 0, 0.0, 1)


@pytest.fixture
def run():
    """The results of one recorded race on one workload, with a quantized engine among them."""
    for path in sorted((DATA / "results").glob("*.json")):
        chats = [result for result in json.loads(path.read_text(encoding="utf-8")) if result["workload"] == "chat"]
        if any("int8" in result["engine"] and "user_tokens_per_s" in result for result in chats) and len(chats) > 1:
            return chats
    pytest.fail("No recorded race has a quantized engine on chat.")


@pytest.fixture
def classroom(tmp_path, run):
    run[-1]["agreement"]["passed"] = False
    run[-1]["speedup"] = 987.65
    for name in NAMES:
        (tmp_path / f"{name}.json").write_text(json.dumps(run))
    return tmp_path


def test_learners_with_similar_names_get_a_line_each(classroom):
    figure = class_chart(read_class(classroom)[0])
    labels = [label.get_text().partition(" (")[0] for label in figure.axes[0].get_yticklabels()]
    plt.close(figure)
    assert sorted(labels) == NAMES


def test_a_failed_result_is_listed_with_no_speed_up(classroom, run):
    merge(classroom)
    with open(classroom / "class.csv", encoding="utf-8-sig", newline="") as file:
        speedups = {row["engine"]: row["speedup"] for row in csv.DictReader(file)}
    assert speedups == {result["engine"]: str(result["speedup"]) for result in run} | {run[-1]["engine"]: ""}
    assert "<td>987.65" not in (classroom / "class.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "old", "new"), [("class.csv", b"passed", b"passed,mark"), ("class.html", b"The", b"My")]
)
def test_merge_replaces_only_what_it_wrote(classroom, name, old, new):
    merge(classroom)
    merge(classroom)
    for theirs in ((classroom / name).read_bytes().replace(old, new), b"name,email\n\xe9"):
        (classroom / name).write_bytes(theirs)
        with pytest.raises(CourseError, match="rename it"):
            merge(classroom)
        assert (classroom / name).read_bytes() == theirs


def table_under(heading, folder):
    section = (folder / "class.html").read_text(encoding="utf-8").partition(f"<h2>{heading}</h2>")[2]
    rows = section.partition("</table>")[0].split("</tr>")[:-1]
    header, *body = (re.findall("<t[hd]>(.*)</t[hd]>", row) for row in rows)
    return [dict(zip(header, row, strict=True)) for row in body]


def test_each_row_says_what_was_measured_and_an_encoder_has_no_ceiling(tmp_path, run):
    recorded = (result for path in (DATA / "results").glob("*.json") for result in results.read(path))
    encoder = next(result for result in recorded if "albert" in result["workload"])
    (tmp_path / "Ada.json").write_text(json.dumps([encoder, run[0]]))
    merge(tmp_path)
    rows = {row["model"]: row for row in table_under("Every result", tmp_path)}
    for result, unit, ceiling in ((encoder, "tokens", ""), (run[0], "decode tokens", f"{run[0]['ceiling']:,.0f}")):
        row = rows[result["model"]]
        assert (row["device"], row["unit"], row["ceiling"]) == (result["device"], f"{unit} per second", ceiling)
    assert "<h1>The class: 1 learner</h1>" in (tmp_path / "class.html").read_text(encoding="utf-8")


def test_a_damaged_file_is_listed_under_its_learner_and_a_load_test_is_not(classroom, capsys):
    for name in ("results/cut.json", "results/rates/curve.json", "results/load/curve.json"):
        (classroom / "Bo" / name).parent.mkdir(parents=True, exist_ok=True)
        (classroom / "Bo" / name).write_text("[{")
    merge(classroom)
    damaged, absent = table_under("Left out", classroom)
    assert damaged["learner"] == absent["learner"] == "Bo"
    assert damaged["why"].startswith("Bo/results/cut.json is not a whole") and "from Bo:" in capsys.readouterr().err


def test_the_class_page_shows_each_learners_stages(classroom, monkeypatch):
    monkeypatch.setenv("TPS_RESULTS", str(classroom / "Bo" / "results"))
    source = b"raise SystemExit"
    files.folder().mkdir(parents=True)
    for part in (*STAGES[2].parts, *STAGES[4].parts):
        files.path_of(part.name).write_bytes(source)
        files.note_verdict(part.name, source, passed=part.name != "int8_gemv")
    files.path_of("int8_gemm").write_bytes(b"edited since its check")
    shutil.copytree(DATA / "results" / "mine", classroom / "Ada")  # no files, but races of stages 5 and 6 on a CPU
    merge(classroom)
    stages = {learner: cells for learner, *cells in map(dict.values, table_under("Stages of mine", classroom))}
    done = "✓ finished"
    assert stages["Ada"] == ["5 of 8 parts", done, "0 of 2 parts", done, done, done]
    assert stages["Bo"][:4] == ["0 of 8 parts", done, "0 of 2 parts", "2 of 4 parts"]
    assert done not in stages[NAMES[0]]


def test_one_round_claims_no_spread(run, tmp_path):
    once = [result | {"samples": {name: values[:1] for name, values in result["samples"].items()}} for result in run]
    for rows, has_spread in ((results.frame(run), True), (results.frame(once), False)):
        figure, _ = ladder_figure(rows)
        plt.close(figure)
        assert ("slowest to fastest round" in [text.get_text() for text in figure.legends[0].texts]) == has_spread
        assert any(results.table(rows).spread) == has_spread
        assert (
            "from one round" not in save_report(rows, LENIENT, tmp_path / "a.html").read_text("utf-8")
        ) == has_spread


@pytest.mark.parametrize(("price", "cost"), [(982.8, "2,730"), (0.45, "1.25"), (3.6e-6, "0.00001"), (0, "0")])
def test_a_cost_is_written_out_in_full(run, price, cost):
    ranking = rank(results.frame(run).assign(tokens_per_s=100), Budget(1e9, 0, 0.0, price))
    assert set(ranking["cost per million tokens"]) == {cost}


def test_random_weights_get_no_verdict_on_quality(run, tmp_path):
    rows = results.frame(run).assign(model="random:7b", perplexity=None, reference_perplexity=None)
    for each in (rows, rows.drop(columns=["perplexity", "reference_perplexity"])):
        ranking = rank(each, LENIENT)
        assert (set(ranking.perplexity), set(ranking.verdict)) == ({"not measured"}, {"within budget"})
    assert "only the speeds" in save_report(rows, LENIENT, tmp_path / "page.html").read_text(encoding="utf-8")


def test_two_workloads_are_not_ranked_together(run):
    with pytest.raises(CourseError, match="one workload"):
        rank(results.frame([*run, run[0] | {"workload": "batch"}]), LENIENT)
