"""Separate Python environments for vendor engines, which each need their own PyTorch."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from helpers.errors import CourseError
from helpers.paths import COURSE, PACKAGE, environments_folder


@dataclass(frozen=True)
class Environment:
    lesson: str
    requirements: tuple[str, ...]
    module: str
    download_gb: int
    systems: tuple[str, ...]


ENVIRONMENTS = {
    # PyTorch 2.10 is the last whose default build uses CUDA 12, as LMDeploy's wheel does.
    "turbomind": Environment(
        "03_turbomind", ("lmdeploy==0.18.0", "torch==2.10.0", "transformers==5.17.0"), "lmdeploy", 5, ("Linux",)
    ),
}


def _python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def ready_environment(engine: str) -> Path | None:
    folder = environments_folder() / engine
    return folder if (folder / "ready").exists() else None


def python_for(engine: str) -> str:
    folder = ready_environment(engine)
    return str(_python_in(folder)) if folder else sys.executable


def engine_of_lesson(notebook: str) -> str:
    """The engine whose environment runs this notebook (or a learner's copy of it), or ''."""
    name = Path(notebook).name
    return next((engine for engine, environment in ENVIRONMENTS.items() if name.startswith(environment.lesson)), "")


def set_up(engine: str) -> None:
    if engine not in ENVIRONMENTS:
        raise CourseError(f"'{engine}' has no environment to set up: choose from {', '.join(ENVIRONMENTS)}.")
    environment, folder = ENVIRONMENTS[engine], environments_folder() / engine
    if platform.system() not in environment.systems or platform.machine() != "x86_64":
        raise CourseError(
            f"{engine} is set up on x86-64 Linux only: on Windows use WSL2, elsewhere the recorded results."
        )
    print(f"Installing {engine} into {folder} (about {environment.download_gb} GB to download).", flush=True)
    (folder / "ready").unlink(missing_ok=True)
    venv.create(folder, with_pip=True)
    python = str(_python_in(folder))
    ours = [need for need in distribution("tokens-per-second").requires or [] if "extra ==" not in need]
    with tempfile.TemporaryDirectory() as scratch:
        # Pin what the lessons touch, and leave the rest to the vendor's own requirements.
        shared = ("ipykernel==", "matplotlib==", "nbmake==", "pandas==")
        pins = [line for line in (COURSE / "pins.txt").read_text().splitlines() if line.startswith(shared)]
        (constraints := Path(scratch) / "pins.txt").write_text("\n".join(pins))
        _run([python, "-m", "pip", "install", "-c", str(constraints), *environment.requirements, *ours], engine)
    link = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})) / "helpers"
    link.unlink(missing_ok=True)
    link.symlink_to(PACKAGE)
    _run([python, "-m", "ipykernel", "install", "--sys-prefix"], engine)
    _run([python, "-c", f"import helpers.backends, {environment.module}"], engine)
    (folder / "ready").touch()
    print(f"{engine} is ready: `tps lab`, `tps test` and `tps bench` now use it.")


def _run(command: list[str], engine: str) -> None:
    if subprocess.run(command, check=False).returncode:
        raise CourseError(
            f"Installing {engine} failed for the reason above: fix it and run `tps setup {engine}` again."
        )
