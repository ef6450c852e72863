"""The course's chart style, and the ladder chart of results."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from PIL import Image

from engines.display import in_notebook
from engines.errors import CourseError
from helpers.measure.results import HERE, speedup_label

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C8C8C"]
COLOURS = {
    "hf": "#8C8C8C",
    "mini": "#0072B2",
    "mine": "#AA4499",
    "turbomind": "#E69F00",
    "tensorrt-llm": "#009E73",
    "onnx": "#56B4E9",
    "turbo": "#D55E00",
    "openvino": "#DDCC77",  # the rest are from Paul Tol's muted palette
    "packed": "#332288",
    "paddle": "#882255",
    "ort-genai": "#44AA99",
    "llama-cpp": "#999933",
}
CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "WenQuanYi Zen Hei")
CEILING_STYLE: dict[str, Any] = {"color": "#D55E00", "linewidth": 2}
UNITS = {"decode_tokens_per_s": "decode tokens per second", "tokens_per_s": "tokens per second"}
STYLE: dict[Any, Any] = {
    "figure.figsize": (7.5, 3.2),
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "axes.prop_cycle": plt.cycler(color=PALETTE),
    "legend.frameon": False,
    "hatch.linewidth": 0.6,
}


def use_style() -> None:
    plt.rcParams.update(STYLE)


@contextmanager
def plain_text_style() -> Iterator[None]:
    """For charts that hold users' names: a dollar sign is no formula, and Chinese gets a font if there is one."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in CHINESE_FONTS if name in installed)]
    with plt.rc_context(STYLE | {"text.parse_math": False, "font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def colour(engine: str) -> str:
    return COLOURS.get(engine.lower().partition("+")[0], PALETTE[3])


def show(figure: Figure, alt: str, path: Path | str | None = None) -> None:
    """Display a figure with a description for screen readers, and save it too if given a path."""
    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=110, facecolor="white")
    plt.close(figure)
    Image.open(drawn).convert("RGB").quantize(128).save(small, "png", optimize=True)  # a third of the size in git
    if path:
        Path(path).write_bytes(small.getvalue())
    if in_notebook():
        from IPython import display

        display.display(display.Image(small.getvalue(), alt=alt))


def ladder(results: pd.DataFrame, title: str | None = None, path: Path | str | None = None) -> None:
    """One bar per result, with its ceiling. Results of different machines, models or workloads get their own panel."""
    with plain_text_style():
        show(*ladder_figure(results, title), path)


def ladder_figure(results: pd.DataFrame, title: str | None = None) -> tuple[Figure, str]:
    if results.empty:
        raise CourseError("There are no results to chart: run race([...]) or `tps bench` first.")
    panels = [
        rows.sort_values("speed")
        for _, rows in results.groupby(["source", "device", "model", "workload", "size"], sort=False)
    ]
    heights = [len(rows) + 1.2 for rows in panels]
    title = title or _finding(panels)
    size = (8.5, 0.9 + 0.3 * sum(heights) + 0.55 * len(panels))
    figure, axes = plt.subplots(len(panels), figsize=size, height_ratios=heights, squeeze=False)
    for panel, rows in zip(axes[:, 0], panels, strict=True):
        _draw_panel(panel, rows)
    figure.suptitle(textwrap.fill(title, 85), x=0.01, ha="left", fontweight="bold", fontsize=12)
    key: list[Any] = [
        Patch(facecolor="0.55", edgecolor="white", hatch=_hatch(name), label=name) for name in results.source.unique()
    ]
    if (results.fastest > results.slowest).any():  # a single round has no spread
        key.append(Line2D([], [], color="black", label="slowest to fastest round"))
    if results.ceiling.notna().any():
        key.append(
            Line2D(
                [],
                [],
                marker="|",
                markersize=12,
                linestyle="",
                color=CEILING_STYLE["color"],
                markeredgewidth=2,
                label="memory-bandwidth ceiling",
            )
        )
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), fontsize=9)
    described = (
        f"{_heading(rows)}: {', '.join(f'{row.engine} {row.speed:,.0f}' for row in rows.itertuples())}"
        for rows in panels
    )
    return figure, f"Bar chart. {title}. {'. '.join(described)}.".replace("\n", ", ")


def _hatch(source: str) -> str:
    return "" if source == HERE else "////"


def _finding(panels: list[pd.DataFrame]) -> str:
    rows = pd.concat(panels)
    rivals = rows[rows.passed.astype(bool) & (rows.engine != rows.baseline)]
    if rivals.empty:
        best = rows.sort_values("speed").iloc[-1]
        return f"{best.engine} reaches {best.speed:,.0f} {UNITS[best.metric]}"
    best = rivals.sort_values("speedup").iloc[-1]
    where = f" ({best.workload}, {best.device})" if len(panels) > 1 else ""
    return f"{best.engine} runs at {best.speedup:.1f}x the speed of {best.baseline}{where}"


def _heading(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    weights = " (random weights: speed only)" if first.model.startswith("random:") else ""
    model = first.model.rpartition("/")[2]
    size = f" at {first['size']} size" if first["size"] in ("full", "quick") else f" ({first['size']})"
    return f"{first.source.capitalize()} on {first.device}\n{model}{weights}, {first.workload}{size}"


def _has_another_baseline(row: Any, rows: pd.DataFrame) -> bool:
    """Whether this bar's speed-up divides by a run of the baseline that is not the one drawn beside it."""
    drawn = rows[rows.engine == row.baseline]
    return row.engine != row.baseline and len(drawn) > 0 and row.run not in set(drawn.run)


def _draw_panel(panel: Axes, rows: pd.DataFrame) -> None:
    places, first = range(len(rows)), rows.iloc[0]
    ceilings = rows.ceiling.astype(float)
    colours = [colour(engine) for engine in rows.engine]
    panel.barh(places, rows.speed, height=0.68, color=colours, hatch=_hatch(first.source), edgecolor="white")
    panel.hlines(places, rows.slowest, rows.fastest, color="black", linewidth=1.2)
    # A far-off ceiling would squash the bars, so it is written at the edge instead.
    near = ceilings[ceilings <= 3 * rows.fastest.max()]
    edge = max(1.04 * max(near, default=0), 1.5 * rows.fastest.max())  # the longest bar's label needs room too
    for place, (row, limit) in enumerate(zip(rows.itertuples(), ceilings, strict=True)):
        figure = f"{row.speed:,.0f}" if row.speed >= 100 else f"{row.speed:.1f}"
        label = f"{figure}  ({speedup_label(row)})"
        if _has_another_baseline(row, rows):
            label = f"{figure}  ({speedup_label(row)}, in its own run)"
        in_the_way = row.fastest < limit < row.fastest + 0.3 * edge  # then the label starts just after the ceiling
        start = limit if in_the_way and limit <= edge else row.fastest
        panel.annotate(label, (start, place), (6, 0), textcoords="offset points", va="center", fontsize=9)
        if limit <= edge:
            panel.vlines(limit, place - 0.38, place + 0.38, **CEILING_STYLE)
        elif limit > edge:
            panel.text(edge * 1.01, place, f"ceiling: {limit:,.0f}", va="center", fontsize=8, color="0.35")
    panel.set_yticks(places, rows.engine)
    if edge > 10_000:
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.locator_params(axis="x", nbins=5)
    panel.set(xlim=(0, edge), ylim=(len(rows) - 0.4, -0.6), xlabel=UNITS[first.metric])
    panel.set_title(_heading(rows), fontweight="normal", fontsize=9.5)
