"""The options and steps that several commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import helpers
from engines.errors import CourseError


def count(text: str | int) -> int:
    if not str(text).strip().isdecimal() or int(text) < 1:
        raise typer.BadParameter(f"'{text}' is not a whole number above 0")
    return int(text)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise typer.BadParameter(f"'{text}' is not a number") from error


def count_option(summary: str) -> Any:
    return Option(parser=count, metavar="N", help=summary)


EngineName = Annotated[str, Option(help="A name and options, such as mini+bf16.")]
ModelName = Annotated[str | None, Option(help="A hub name, a folder or random:tiny. Default: TPS_MODEL, or by device.")]
Quick = Annotated[bool, Option("--quick", help="Use the lessons' smaller sizes.")]
Rounds = Annotated[int | None, count_option("Timed rounds. Default: 7 on a CPU at full size, else 3.")]
Note = Annotated[str, Option(help="A remark to store with the results.")]
Output = Annotated[Path | None, Option(metavar="FOLDER", help="Save here, and not in your results folder.")]


def print_and_save(table: str, run: Any, folder: Path | None) -> None:
    """A full disk must not lose the table, and a closed pipe must not lose the file."""
    from helpers.measure.results import save

    try:
        print(table, flush=True)
    finally:
        try:
            print(f"Saved to {save(run, folder)}", file=sys.stderr)
        except OSError as error:
            raise CourseError(f"These results were not saved ({reason(error)}): try another --output.") from error


def follow_rank_zero(engines: str, model: str | None) -> None:
    """Under torchrun, rank 0 carries out the command. The others only run their slices of the model, and exit."""
    from engines.adapters.registry import Spec

    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        sharded = [engine for engine in engines.split(",") if Spec.parse(engine).ranks]
        if len(sharded) != 1:
            raise CourseError("torchrun needs exactly one engine with +tpN, such as mini+tp2.")
        helpers.load_engine(sharded[0], model)


def reason(error: OSError) -> str:
    return f"{error.strerror}: {error.filename}" if error.filename else error.strerror or str(error)
