"""Which engines and lessons run on this machine, and what would add the others."""

import os
import platform
import shutil
from importlib.util import find_spec

from helpers.backends.spec import KINDS, Spec
from helpers.environments import ready_environment
from helpers.machine import default_device, default_dtype, device_name, dtype_name, free_memory
from helpers.models import model_name
from helpers.paths import NOTEBOOKS

# What a lesson's optional cells need. Everything else in it runs anywhere.
LESSON_NEEDS = {"03_turbomind": ["turbomind"]}


def has_cpp_compiler() -> bool:
    return any(
        shutil.which(name) for name in ([os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])
    )


def why_missing(spec: Spec, in_this_process: bool = False) -> str | None:
    """The rest of a sentence that begins with the engine's name, or None if it runs here."""
    if "compile" in spec.options and default_device() == "cpu" and not has_cpp_compiler():
        return "needs a C++ compiler: install g++, Xcode's command line tools or Visual Studio's build tools"
    importable = all(find_spec(package) for package in spec.kind.packages)
    if spec.kind.vendor and default_device() != "cuda":
        return f"needs an NVIDIA GPU: on a machine with one, run `tps setup {spec.name}`"
    if importable:
        return None
    if not ready_environment(spec.name):
        return f"is not installed: run `tps setup {spec.name}`"
    return (
        "has its own environment: open this lesson with `tps lab`, or restart its kernel" if in_this_process else None
    )


def doctor() -> None:
    device = default_device()
    print(f"Python {platform.python_version()} on {platform.system()}")
    print(f"Device: {device_name(device)}, {free_memory(device) / 1e9:.0f} GB free")
    print(f"Default model: {model_name()} in {dtype_name(default_dtype())}")

    print("\nEngines")
    for engine in [*KINDS, "hf+compile"]:
        print(f"  {engine:<14}{why_missing(Spec.parse(engine)) or 'ready'}")

    print("\nLessons")
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        missing = [engine for engine in LESSON_NEEDS.get(notebook.stem, []) if why_missing(Spec.parse(engine))]
        print(f"  {notebook.stem:<25}runs" + (f", without its {' and '.join(missing)} cells" if missing else ""))
