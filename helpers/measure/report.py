"""Rank a race against a budget, and save pages that need no other file."""

import io
import numbers
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from engines.errors import CourseError
from engines.models import is_random
from engines.paths import DATA
from helpers.measure.charts import ladder_figure, plain_text_style
from helpers.measure.latency import SLO


@dataclass(frozen=True)
class Budget:
    first_token_ms: float
    user_tokens_per_s: float  # the slowest stream that one user will accept
    perplexity_rise: float  # 0.01 is one per cent
    price_per_hour: float
    busy_share: float = 1.0
    percentile: float = 95  # in a load test, the per cent of requests that must keep within each limit

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise CourseError(f"A {name} of {value!r} is not possible: give a plain number, 0 or more.")
        if self.perplexity_rise >= 1:
            raise CourseError(f"A perplexity_rise of {self.perplexity_rise} is not in per cent: write 0.02 for 2%.")
        if not 0 < self.busy_share <= 1:
            raise CourseError(f"A busy_share of {self.busy_share} is not possible: give a fraction above 0, up to 1.")

    @property
    def slo(self) -> SLO:
        tpot_ms = round(1000 / self.user_tokens_per_s, 1) if self.user_tokens_per_s else None
        return SLO(self.first_token_ms, tpot_ms, self.percentile)


def cost_per_million(tokens_per_s: float, price_per_hour: float, busy_share: float) -> float:
    return price_per_hour * 1e6 / (tokens_per_s * 3600 * busy_share)


def three_figures(value: float) -> str:
    """Three significant figures, written out in full: 2,730 and not 2.73e+03."""
    return f"{Decimal(f'{value:.3g}'):,f}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def perplexity_rise(results: pd.DataFrame) -> pd.Series:
    measured = results.reindex(columns=["perplexity", "reference_perplexity"]).astype(float)
    return measured.perplexity / measured.reference_perplexity - 1


def rank(results: pd.DataFrame, budget: Budget) -> pd.DataFrame:
    """One race's engines: those within the budget first, and the cheapest of them at the top."""
    if results.run.nunique() != 1 or results.workload.nunique() != 1 or "user_tokens_per_s" not in results:
        raise CourseError("A ranking compares the decoders of one race on one workload: give it what `race` returned.")
    rise = perplexity_rise(results)
    faults = pd.DataFrame(
        {
            "failed its check": ~results.passed,
            "too much quality lost": rise > budget.perplexity_rise,
            "first token too late": results.ttft_ms > budget.first_token_ms,
            "stream too slow": pd.to_numeric(results.user_tokens_per_s) < budget.user_tokens_per_s,
        }
    )
    cost = results.tokens_per_s.map(lambda rate: cost_per_million(rate, budget.price_per_hour, budget.busy_share))
    ranking = pd.DataFrame(
        {
            "engine": results.engine,
            "verdict": [", ".join(faults.columns[row]) or "within budget" for row in faults.to_numpy()],
            "cost per million tokens": cost.map(three_figures),
            "tokens/s in all": results.tokens_per_s.round(1),
            "tokens/s per user": pd.to_numeric(results.user_tokens_per_s).round(1),
            "first token, ms": results.ttft_ms.round().astype(int),
            "top-1": results.top1.map("{:.0%}".format),
            "perplexity": rise.map("{:+.1%}".format).where(rise.notna(), "not measured"),
            "weights and cache, GB": results.memory_gb.round(2),
        }
    )
    order = results.assign(out=faults.any(axis=1)).sort_values(["out", "tokens_per_s"], ascending=[True, False]).index
    return ranking.loc[order].set_index("engine").rename_axis(columns=f"{results.concurrency.iloc[0]} at once")


def save_report(results: pd.DataFrame, budget: Budget, path: Path | str) -> Path:
    """The ranking, its chart and its method as one page. It names the prompts' file, and holds none of the prompts."""
    ranking = rank(results, budget).rename_axis(columns=None).reset_index()
    first = results.iloc[0]
    with plain_text_style():
        chart = as_svg(*ladder_figure(results))
    rounds = len(first.samples["seconds"])
    speeds = f"medians of {rounds} rounds" if rounds > 1 else "from one round, so their spread is unknown"
    method = (
        f"{first.model} on {first.device}, {first.date[:10]}. "
        f"{counted(first.requests, 'prompt')} from {first.workload}, "
        f"{first.concurrency} at once, with {first.new_tokens / first.requests:.0f} tokens in a reply on average. "
        "Every round starts from a cold prefix cache. "
        f"Speeds are {speeds}. Top-1 is the share of the checked tokens on "
        "which the engine and Hugging Face in fp32 agree. Perplexity is the rise over that reference on the course's "
        "own English text, and lower is better. An engine whose perplexity was not measured is not held to that limit."
    )
    if is_random(first.model):
        method += " The weights are random, so only the speeds mean anything."
    limits = (
        f"The first token within {budget.first_token_ms:g} ms, then at least {budget.user_tokens_per_s:g} tokens a "
        f"second, with perplexity at most {budget.perplexity_rise:.1%} higher. The machine costs "
        f"{budget.price_per_hour:g} an hour and is busy {budget.busy_share:.0%} of the time."
    )
    fit = results.set_index("engine").loc[ranking.engine[ranking.verdict == "within budget"]]
    title = f"Choose {fit.index[0]}" if len(fit) else "No engine meets this budget"
    if len(fit) > 1 and fit.fastest.iloc[1] >= fit.slowest.iloc[0]:
        title += f" or {fit.index[1]}: race more rounds to tell them apart"
    parts = [("Ranking", ranking), ("Budget", limits), ("Speed", chart), ("How it was measured", method)]
    return write_page(Path(path), title, parts)


def as_svg(figure: Figure, alt: str) -> Markup:
    """Its labels stay text, so a browser can show names in any script."""
    drawn = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    plt.close(figure)
    return Markup(f'<svg role="img" aria-label="{escape(alt)}"{drawn.getvalue().partition("<svg")[2]}')


def page(title: str, body: str) -> str:
    style = (DATA / "page.css").read_text(encoding="utf-8")
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{style}</style></head><body>{body}</body></html>\n'


def write_page(path: Path, title: str, parts: list) -> Path:
    """Each part is a heading, and a table, a chart or a paragraph. All that is not `Markup` is escaped."""
    body = f"<h1>{escape(title)}</h1>"
    for heading, part in parts:
        is_table = isinstance(part, pd.DataFrame)
        content = part.to_html(index=False, border=0, na_rep="") if is_table else f"<p>{escape(part)}</p>"
        body += f"<h2>{escape(heading)}</h2>{content}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page(title, body), encoding="utf-8")
    return path
