"""Result files: each is a JSON list of the results of one run, written once and never changed."""

import json
import platform
import statistics
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from engines.errors import CourseError
from engines.machine import device_name
from engines.models import public_name
from engines.paths import DATA, results_folder
from engines.protocol import Details
from helpers.measure.prompt_files import read_text
from helpers.measure.timing import Pass

FORMAT = 1
HERE, RECORDED = "measured here", "recorded"
Result = dict[str, Any]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Stored(BaseModel):
    """The fields that a stored result must have. It may have others, which are kept."""

    model_config = ConfigDict(extra="allow", strict=True)
    run: str
    date: str
    device: str
    engine: str
    model: str
    dtype: str
    size: str


class Verdict(BaseModel):
    passed: bool = Field(strict=True)


class StoredRace(Stored):
    workload: str
    metric: str
    baseline: str
    speedup: Positive
    ceiling: Positive | None
    agreement: Verdict
    samples: dict[str, list[Positive | None]]

    @model_validator(mode="after")
    def has_its_metric(self) -> Self:
        rounds = self.samples.get(self.metric) or [None]
        TypeAdapter(list[Positive]).validate_python([getattr(self, self.metric, None), *rounds], strict=True)
        return self


@dataclass
class Entry:
    """Everything that was seen of one engine on one workload, which `race_result` turns into a result."""

    spec: Any
    workload: Any
    details: Details
    heat: int
    load_s: float
    warm_up: Any = None
    passes: list[Pass] = field(default_factory=list)
    evidence: Any = None  # what the check needs from the engine while it is loaded
    agreement: dict[str, Any] = field(default_factory=dict)
    fields: Result = field(default_factory=dict)  # those that only one kind of race has, and the "metric"


def paired_ratio(speeds: list[float], baseline: list[float]) -> float:
    """The median of each round's own ratio, so that a slow spell, which hits both engines, cancels out."""
    return statistics.median(speed / base for speed, base in zip(speeds, baseline, strict=True))


def samples(passes: list[Pass]) -> dict[str, list[Any]]:
    return {name: [timed.figures[name] for timed in passes] for name in passes[0].figures}


def medians(passes: list[Pass]) -> Result:
    return {name: None if None in values else statistics.median(values) for name, values in samples(passes).items()}


def about_engine(name: str, details: Details) -> Result:
    about: Result = {"engine": name, "dtype": details.dtype, "versions": details.versions, "note": details.note}
    return about | ({"parts": details.parts} if details.parts else {})


def race_result(entry: Entry, baseline: Entry) -> Result:
    metric = entry.fields["metric"]
    paired = entry.heat == baseline.heat  # engines of different heats never took turns, so their rounds are no pairs
    if paired:
        speedup = paired_ratio(samples(entry.passes)[metric], samples(baseline.passes)[metric])
    else:
        speedup = medians(entry.passes)[metric] / medians(baseline.passes)[metric]
    return {
        **about_engine(entry.spec.text, entry.details),
        "workload": entry.workload.name,
        "size": entry.workload.size,
        **medians(entry.passes),
        **entry.fields,
        "baseline": baseline.spec.text,
        "speedup": speedup,
        "heat": entry.heat,
        "agreement": entry.agreement,
        "load_s": entry.load_s,
        "convert_s": entry.details.convert_s,
        "warm_up_s": entry.warm_up.figures["seconds"],
        **({"step_ms": entry.details.step_ms} if entry.details.step_ms else {}),
        "samples": samples(entry.passes),
    }


def stamped(run: list[Result], model: str, device: str, note: str) -> list[Result]:
    """Add to each result where, when and on what it was measured."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in ("torch", "transformers")}
    shared = {
        "format": FORMAT,
        "run": uuid.uuid4().hex[:8],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "model": public_name(model),
    }
    for result in run:
        result["versions"] = versions | result["versions"]
        result["note"] = "; ".join(filter(None, [result["note"], note]))
    return [shared | result for result in run]


def save(run: list[Result], folder: Path | None = None) -> Path:
    """A new file for every run, which appears whole, so neither an interrupt nor another notebook can lose any."""
    folder = folder or results_folder()
    path = folder / f"{run[0]['date'][:10]}-{run[0]['run']}.json"
    partial = path.with_suffix(".partial")
    folder.mkdir(parents=True, exist_ok=True)
    partial.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    return partial.replace(path)


def read(
    path: Path, schema: type[Stored] = StoredRace, format_field: str = "format", newest: int = FORMAT
) -> list[Result]:
    try:
        run = json.loads(read_text(path))
        if max(result[format_field] for result in run) > newest:
            raise CourseError(f"{path} was written by a newer release of the course: update yours to read it.")
        for result in run:
            schema.model_validate(result)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CourseError(f"{path} is not a whole results file: move it out of that folder, or restore it.") from error
    return run


def frame(run: list[Result], source: str = HERE) -> pd.DataFrame:
    """One row per result. `speed` is the figure that its workload is compared by, from `slowest` to `fastest`."""
    return pd.DataFrame(
        result
        | result["agreement"]
        | {
            "source": source,
            "size": _size(result),
            "speed": result[result["metric"]],
            "slowest": min(result["samples"][result["metric"]]),
            "fastest": max(result["samples"][result["metric"]]),
        }
        for result in run
    )


def _size(result: Result) -> str:
    """Races on one file of prompts are comparable only under the same load."""
    if result["size"] != "custom" or not {"concurrency", "new_tokens", "requests"} <= result.keys():
        return result["size"]
    return f"{result['requests']} prompts, {result['concurrency']} at once, {result['new_tokens']} tokens out in all"


def read_curves(source: str, subfolder: str, shape: type[Stored], format_key: str, version: int) -> list[list[Result]]:
    """The files of one kind of load test, the oldest first."""
    folder = (DATA / "results" if source == RECORDED else results_folder()) / subfolder
    curves = [read(path, shape, format_key, version) for path in folder.glob("*.json")]
    curves.sort(key=lambda curve: curve[0]["date"])
    return [[point | {"source": source} for point in curve] for curve in curves]


def load_results(source: str | None = None, **wanted: str | list[str]) -> pd.DataFrame:
    """The newest result of each engine in each setting: the learner's ("measured here"), "recorded", or both.

    Keywords keep the rows that match, as in `workload="chat"` or `engine=["hf", "mini"]`.
    """
    folders = {HERE: results_folder(), RECORDED: DATA / "results"}
    if source is not None and source not in folders:
        raise CourseError(f"Results are '{HERE}' or '{RECORDED}', not '{source}': choose one, or neither for both.")
    runs = [
        frame(read(path), origin)
        for origin, folder in folders.items()
        if source in (None, origin)
        for path in sorted(folder.glob("*.json"))
    ]
    if not runs:
        return pd.DataFrame(columns=[*StoredRace.model_fields, "source", "speed"])
    rows = pd.concat(runs, ignore_index=True).sort_values("date", kind="stable")
    for column, values in wanted.items():
        rows = rows[rows[column].isin([values] if isinstance(values, str) else values)]
    setting = ["source", "device", "model", "workload", "size", "engine"]
    return rows.drop_duplicates(setting, keep="last").reset_index(drop=True)


def table(results: pd.DataFrame) -> pd.DataFrame:
    """The columns that a person reads first."""
    decoders, encoders = (name in results and results[name].notna().any() for name in ("top1", "max_error"))

    def text(values: pd.Series, form: str) -> pd.Series:
        return values.map(lambda value: "" if pd.isna(value) else form.format(value))

    shown = pd.DataFrame({"engine": results.engine, "workload": results.workload, "floats": results.dtype})
    if decoders:
        shown["first token, ms"], shown["decode tokens/s"] = results.ttft_ms, results.decode_tokens_per_s
    if encoders:
        shown["batch, ms"] = text(1000 * results.seconds, "{:,.2f}")
    shown["overall tokens/s"] = results.tokens_per_s
    if "tokens_per_step" in results and results.tokens_per_step.notna().any():
        shown["acceptance length"] = text(results.tokens_per_step, "{:.2f}")
    spread = (results.fastest - results.slowest) / results.speed
    shown["spread"] = text(spread.where(results.fastest > results.slowest), "{:.0%}")  # a single round has none
    shown["speed-up"] = [speedup_label(row) for row in results.itertuples()]
    if decoders:
        shown["top-1"], shown["worst gap"] = text(results.top1, "{:.0%}"), text(results.worst_gap, "{:.3f}")
        if "logprob_error" in results:
            shown["log-prob error"] = text(results.logprob_error, "{:.2f}")
    if encoders:
        shown["largest error"], shown["cosine"] = (
            text(results.max_error, "{:.0e}"),
            text(results.token_cosine, "{:.4f}"),
        )
    if "perplexity" in results:
        shown["perplexity"] = text(results.perplexity / results.reference_perplexity - 1, "{:+.1%}")
    return shown.round(1).set_index("engine")


def speedup_label(row: Any) -> str:
    if not row.passed:
        return "failed its check"
    if row.engine == row.baseline and row.speedup == 1:
        return "baseline"
    unpaired = getattr(row, "heat", 1) > 1  # the baseline is in the first heat
    return f"{row.speedup:.2f}x {row.baseline}" + ", unpaired" * unpaired


def require_agreement(run: list[Result]) -> None:
    for result in run:
        agreement = result["agreement"]
        if not agreement["passed"]:
            raise CourseError(
                f"{result['engine']} disagrees with the fp32 reference on {result['workload']} "
                f"({agreement['rule']} {agreement[agreement['rule']]:.3g}, allowed {agreement['margin']}), "
                "so its speed does not count: try a wider format, or look for a fault in the engine."
            )
