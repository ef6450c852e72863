"""The `tps` command. Each subcommand imports what it needs, so `--help` and mistakes answer at once."""

import contextlib
import io
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import helpers
from engines.errors import CourseError
from engines.paths import COURSE
from helpers.cli.service import load, serve
from helpers.cli.shared import (
    EngineName,
    ModelName,
    Note,
    Output,
    Quick,
    Rounds,
    count_option,
    follow_rank_zero,
    print_and_save,
    reason,
)

app = typer.Typer(
    help="Tokens per Second: a course on fast transformer inference.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
PASSES_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": ["--help"]}


@app.command(context_settings=PASSES_ON, options_metavar="[DIR] [OPTIONS]")
def lab(context: typer.Context) -> None:
    """Open your working copy of the lessons, or the one in DIR. Options such as --port=9000 go to JupyterLab."""
    from helpers.lab import open_lab

    folder = next((word for word in context.args if not word.startswith("-")), None)
    open_lab(Path(folder) if folder else None, [word for word in context.args if word != folder])


@app.command(context_settings=PASSES_ON)
def test(
    context: typer.Context,
    require: Annotated[list[str] | None, Option(metavar="ENGINE", help="Fail if its cells are skipped.")] = None,
) -> int:
    """Run every lesson and test. Other arguments go to pytest."""
    required = [f"--require={engine}" for engine in require or []]
    command = [sys.executable, "-m", "pytest", "-p", "helpers.testing", "--nbmake", *required, *context.args]
    return subprocess.run(command, cwd=COURSE, check=False).returncode


@app.command()
def record(
    notebooks: Annotated[list[Path], Argument(metavar="NOTEBOOK...", exists=True, dir_okay=False, resolve_path=True)],
    require: Annotated[list[str] | None, Option(metavar="ENGINE", help="Fail if its cells are skipped.")] = None,
    note: Annotated[str, Option(help="A remark on the model, such as 'a rounded copy', for the labels.")] = "",
    output: Annotated[Path | None, Option(metavar="FOLDER", help="Save here, and not in notebooks/recordings.")] = None,
) -> int:
    """Test lessons as `tps test` does, and save what their optional cells show, for readers who cannot run them."""
    from helpers.recordings import RECORDINGS

    folder = (output or RECORDINGS).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    options = [f"--record={folder}", f"--note={note}", *(f"--require={engine}" for engine in require or [])]
    command = [sys.executable, "-m", "pytest", "-p", "helpers.testing", "--nbmake", *options, *map(str, notebooks)]
    return subprocess.run(command, cwd=COURSE, check=False).returncode


@app.command()
def doctor() -> None:
    """Say which lessons and engines run here."""
    helpers.doctor()


@app.command()
def progress() -> None:
    """Show which exercises you have solved, and check any part of your engine that you have edited."""
    from helpers.exercises import scorecard
    from helpers.parts import check_edited_parts

    check_edited_parts()
    scorecard()


def add_folder_command(name: str, function: str, summary: str) -> None:
    @app.command(name, help=summary)
    def command(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
        pkgutil.resolve_name(function)(folder.expanduser())


add_folder_command("copy", "helpers.working_copy:copy_lessons", "Make or refresh a working copy, without opening it.")
add_folder_command("upgrade", "helpers.upgrade:upgrade", "Fix the imports in saved notebooks, keeping the originals.")
add_folder_command("bundle", "helpers.workshop.bundle:make_bundle", "Copy the course, its wheels and models into DIR.")
add_folder_command("merge", "helpers.workshop.classroom:merge", "Chart a class's results, from a subfolder for each.")


@app.command()
def site(
    folder: Annotated[Path, Argument(metavar="DIR")],
    lessons: Annotated[Path | None, Option(metavar="FOLDER", help="Use the edited lessons in this folder.")] = None,
) -> None:
    """Write the lessons, slides and manual as web pages."""
    from helpers.workshop.site import build_site

    build_site(folder.expanduser(), lessons.expanduser() if lessons else None)


@app.command()
def setup(engine: str) -> None:
    """Install a vendor's engine in an environment of its own."""
    from engines.process.environments import set_up

    set_up(engine)


@app.command()
def generate(
    engine: EngineName,
    prompt: Annotated[str, Option()],
    model: ModelName = None,
    max_new_tokens: Annotated[int, count_option("The longest reply.")] = 128,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    as_json: Annotated[bool, Option("--json", help="Print the text and the new token ids as JSON.")] = False,
) -> None:
    """Print one reply."""
    from engines.adapters import LoadedEngine
    from engines.mini.text import decode
    from engines.models import Model
    from engines.protocol import Capacity
    from helpers.parts import prepared

    follow_rank_zero(engine, model)
    with contextlib.redirect_stdout(sys.stderr):
        spec = prepared(engine)
        chosen = Model(model)
        request = chosen.request(prompt, max_new_tokens, raw, temperature, top_p, seed)
        loaded = LoadedEngine(spec, chosen, Capacity(length=len(request.prompt) + request.max_new_tokens))
    with loaded:
        job = loaded.complete(request, None if as_json else lambda text: print(text, end="", flush=True))
    print(json.dumps({"text": decode(chosen.tokenizer, job.tokens), "token_ids": job.tokens}) if as_json else "")


@app.command()
def bench(
    engine: EngineName,
    workload: Annotated[
        str, Option(help="chat, sampled, batch, long, mixed, essays, edit, albert-ragged, or a shape like 8x300x200.")
    ] = "",
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Your own prompts, in place of a workload.")] = None,
    model: ModelName = None,
    max_new_tokens: Annotated[int | None, count_option("Reply length for --prompts. Default: 128.")] = None,
    concurrency: Annotated[int | None, count_option("Prompts in flight at once. Default: all, up to 32.")] = None,
    quick: Quick = False,
    rounds: Rounds = None,
    note: Note = "",
    output: Output = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Race engines. Separate engines, or workloads, with commas. The first engine is the baseline."""
    if bool(workload) == bool(prompts):
        raise CourseError("Give either --workload or --prompts: see `tps bench --help`.")
    if workload and (max_new_tokens or concurrency):
        raise CourseError("A named workload has a fixed size: use --max-new-tokens and --concurrency with --prompts.")
    from helpers.measure import harness, results
    from helpers.measure.workloads import UserPrompts

    follow_rank_zero(engine, model)
    workloads = [UserPrompts(prompts, max_new_tokens or 128, concurrency)] if prompts else workload.split(",")
    with contextlib.redirect_stdout(sys.stderr):
        run = harness.measure(engine.split(","), workloads, model, quick, rounds, note)
    print_and_save(json.dumps(run) if as_json else results.table(results.frame(run)).to_string(), run, output)
    results.require_agreement(run)


app.command()(serve)
app.command()(load)


@app.command()
def train(
    output: Annotated[Path, Option(metavar="FILE", help="A new .safetensors file.")],
    model: ModelName = None,
    batches: Annotated[int, count_option("Batches of 96 replies to learn from.")] = 24,
    steps: Annotated[int, count_option("Steps of training.")] = 2400,
) -> None:
    """Train a draft head for mini+redrafter."""
    from engines.distill import train_head
    from engines.models import Model

    if output.exists() or not output.parent.is_dir():
        raise CourseError(f"{output} exists, or its folder does not: name a new file with --output.")
    train_head(Model(model), output, batches, steps)
    print(f"Saved. To use it with mini+redrafter, set TPS_HEAD={output}")


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it could not write ✓ or Chinese
        sys.stdout.reconfigure(encoding="utf-8")
    words = list(sys.argv[1:] if argv is None else argv) or ["lab"]
    tps = typer.main.get_group(app)
    try:
        with tps.make_context("tps", words) as context:
            return tps.invoke(context) or 0
    except typer.Exit as done:  # after --help
        return done.exit_code
    except typer.TyperException as error:
        command = f"tps {words[0]}" if words[0] in tps.commands else "tps"
        print(f"{error.format_message().rstrip('.?')}: see `{command} --help`.", file=sys.stderr)
    except CourseError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{reason(error)}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted; earlier results are untouched.", file=sys.stderr)
        return 130
    return 1
