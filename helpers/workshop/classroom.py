"""Merge the result files that learners hand in into one chart and one spreadsheet."""

import itertools
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from engines.errors import CourseError
from engines.mine.files import digest
from engines.mine.parts import STAGES
from helpers.measure import load, rates, results
from helpers.measure.charts import UNITS, colour, plain_text_style
from helpers.measure.report import as_svg, counted, write_page

SETTING = ["model", "workload", "size"]
FIGURES = ["speed", "metric", "ceiling", "baseline", "speedup", "passed"]
COLUMNS = ["learner", "device", *SETTING, "engine", "dtype", *FIGURES]
BEGINNINGS = {"class.csv": f"\ufeff{','.join(COLUMNS)}\n", "class.html": "<!doctype.*\n.*<title>The class: "}


def read_class(folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Everyone's results, oldest first, and what was left out. A learner is named by their subfolder, or their file."""
    runs, left_out = [], []
    for path in sorted(folder.rglob("*.[jJ][sS][oO][nN]")):
        parts = path.relative_to(folder).parts
        is_load_test = bool({load.FOLDER, rates.FOLDER} & set(parts[1:-1]))
        if is_load_test or any(part.startswith((".", "__MACOSX")) for part in parts):
            continue
        learner = parts[0] if parts[1:] else path.stem
        try:
            runs.append(results.frame(results.read(path)).assign(learner=learner))
        except (CourseError, OSError) as error:  # one bad file must not cost the class its chart
            left_out.append((learner, str(error).replace(str(path), "/".join(parts))))
            print(f"Left out, from {learner}: {error}", file=sys.stderr)
    if not runs:
        raise CourseError(f"There are no result files in {folder}: put each learner's in a subfolder with their name.")
    handed_in = {path.name for path in folder.glob("[!.]*") if path.is_dir() or path.suffix.lower() == ".zip"}
    if absent := sorted(handed_in - {run.learner[0] for run in runs} - {"__MACOSX"}):
        print(f"No results from {', '.join(absent)}. Unzip any archive first.", file=sys.stderr)
        left_out += [(name, "No results were found. Unzip any archive first.") for name in absent]
    rows = pd.concat(runs, ignore_index=True).sort_values("date", kind="stable")
    rows["speedup"] = rows.speedup.where(rows.passed)  # a wrong answer earns none
    return rows, pd.DataFrame(sorted(left_out), columns=["learner", "why"])


def parts_written(folder: Path, own_results: pd.DataFrame) -> set[str]:
    """The parts of `mine` that passed their check on the learner's machine. None of their code is run here."""
    if any(folder.glob("**/mine/.history")):
        sources = (path for path in folder.glob("**/mine/*.py") if path.is_file())
        marks = {path: f".history/{path.stem}.passed.{digest(path.read_bytes())}" for path in sources}
        return {path.stem for path, mark in marks.items() if (path.parent / mark).exists()}
    # That hidden folder is easily lost in a copy, but each race of `mine` also says whose parts it ran.
    races = [parts for parts in own_results.get("parts", []) if isinstance(parts, dict)]
    authors = {name: author for parts in races for name, author in parts.items() if author != "not run"}
    return {name for name, author in authors.items() if author == "yours"}


def stage_table(folder: Path, rows: pd.DataFrame) -> pd.DataFrame:
    with_parts = {path.relative_to(folder).parts[0] for path in folder.glob("[!.]*/**/mine/.history")}
    table = []
    for learner in sorted({*rows.learner, *with_parts}):
        written, row = parts_written(folder / learner, rows[rows.learner == learner]), {"learner": learner}
        for number, stage in STAGES.items():
            done, total = sum(part.name in written for part in stage.parts), len(stage.parts)
            row[f"{number}. {stage.title}"] = "✓ finished" if done == total else f"{done} of {total} parts"
        table.append(row)
    return pd.DataFrame(table)


def result_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.sort_values(["learner", *SETTING])
    return rows[["learner", "device", "model", "workload", "size", "engine"]].assign(
        speed=rows.speed.map("{:,.1f}".format),
        ceiling=rows.ceiling.astype(float).map("{:,.0f}".format, na_action="ignore").fillna(""),
        unit=rows.metric.map(UNITS),
        **{"speed-up": [results.speedup_label(row) for row in rows.itertuples()]},
    )


def class_chart(rows: pd.DataFrame) -> Figure:
    """A line for each learner's machine, and a mark for each engine."""
    rows = rows.assign(who=rows.learner + " (" + rows.device + ")", share=100 * rows.speed / rows.ceiling.astype(float))
    places = {who: place for place, who in enumerate(rows.groupby("who").speed.max().sort_values().index)}
    labels = [textwrap.wrap(who, 55) for who in places]  # never cut, as two names may differ only at their ends
    height = 1.6 + len(places) * (0.15 + 0.15 * max(map(len, labels)))
    figure, (axes, shares) = plt.subplots(1, 2, sharey=True, width_ratios=[2, 1], figsize=(11, height))
    for (engine, own), marker in zip(rows.groupby("engine"), itertools.cycle("os^vP*X<>"), strict=False):
        look: dict[str, Any] = {"color": colour(engine), "markeredgecolor": "black", "markersize": 9, "clip_on": False}
        axes.plot(own.speed, own.who.map(places), marker, label=engine, **look)
        shares.plot(own.share, own.who.map(places), marker, **look)
    axes.set_yticks(list(places.values()), ["\n".join(lines) for lines in labels])
    axes.set(xlim=0, ylim=(-0.6, len(places) - 0.4), xlabel=f"{UNITS[rows.metric.iloc[0]]}, measured by each learner")
    shares.set(xlim=0, xlabel="per cent of its ceiling")
    shares.set_visible(bool(rows.share.notna().any()))  # an encoder has no ceiling
    for panel in (axes, shares):
        panel.grid(axis="y", color="0.9")
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def as_text(cell: object) -> object:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def merge(folder: Path) -> None:
    # An earlier merge may be replaced. A class list of the same name, or a column of marks added to ours, may not.
    for name, beginning in BEGINNINGS.items():
        path = folder / name
        if path.exists() and not re.match(beginning, path.read_text(encoding="utf-8", errors="replace")):
            raise CourseError(f"{path} is not as `tps merge` wrote it, and would be lost: rename it first.")
    every_run, left_out = read_class(folder)
    rows = every_run.drop_duplicates(["learner", "device", *SETTING, "engine"], keep="last")
    parts: list[tuple[str, object]] = [("Left out", left_out)] if len(left_out) else []
    parts.append(("Stages of mine", stage_table(folder, every_run)))
    rows[COLUMNS].map(as_text).to_csv(folder / "class.csv", index=False, encoding="utf-8-sig")
    settings = sorted(rows[rows.passed].groupby(SETTING), key=lambda item: -item[1].learner.nunique())
    for (model, workload, size), own in settings:
        with plain_text_style():
            chart = as_svg(class_chart(own), f"Each learner's speed with each engine on {workload}.")
        parts.append((f"{workload} ({size}), {model}", chart))
    parts.append(("Every result", result_table(rows)))
    write_page(folder / "class.html", f"The class: {counted(rows.learner.nunique(), 'learner')}", parts)
    print(f"Wrote {folder / 'class.html'} and class.csv, from {counted(len(rows), 'result')}.")
