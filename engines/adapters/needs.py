"""What engines and lessons need of a machine. Each check returns None, or a phrase that says what is missing."""

import os
import shutil
from importlib.metadata import version
from importlib.util import find_spec

import torch

from engines.machine import default_device, has_nvidia_gpu
from engines.paths import IN_CHECKOUT
from engines.process.environments import ENVIRONMENTS, ready_environment, why_cannot_compile
from engines.process.ranks import is_rank, why_no_ranks


def extra(name: str, module: str) -> str | None:
    """An optional package, which the course's extra of that name installs."""
    if find_spec(module):
        return None
    target = f'-e ".[{name}]"' if IN_CHECKOUT else f'"tokens-per-second[{name}]"'
    return f"is not installed: run `pip install {target}` in the course's environment, if this system has a wheel"


def triton() -> str | None:
    return extra("triton", "triton")


def turbo_python() -> str | None:
    if shutil.which(os.environ.get("TPS_TURBO_PYTHON", "")):
        return None
    return "is not set up: build it as docs/encoders.md says, and set TPS_TURBO_PYTHON to its Python"


def nvidia_gpu() -> str | None:
    return None if has_nvidia_gpu() else "needs an NVIDIA GPU"


def fp8_tensor_cores() -> str | None:
    if default_device() == "cuda" and has_nvidia_gpu() and torch.cuda.get_device_capability() >= (8, 9):
        return None
    return "needs an NVIDIA GPU with fp8 arithmetic, such as an RTX 40 or an H100: use +int8"


def cpp_compiler() -> str | None:
    if " " in torch.__file__ and default_device() == "cpu":  # PyTorch does not quote it for the linker
        return "fails when PyTorch's path has a space in it: install the course in a folder with none"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if any(map(shutil.which, names)):
        return None
    return "needs a C++ compiler: install g++, Xcode's command line tools or Visual Studio's build tools"


def private_ranks() -> str | None:
    if is_rank():
        return "starts its own ranks: run it without torchrun"
    return why_no_ranks(private_network=True)


def devices_for(ranks: int) -> str | None:
    if default_device() == "mps":
        return "needs NVIDIA GPUs or the CPU: set TPS_DEVICE=cpu"
    if default_device() == "cuda" and not is_rank() and (cards := torch.cuda.device_count()) < ranks:
        return f"needs {ranks} GPUs, and this machine has {cards}: set TPS_DEVICE=cpu to run its ranks on the CPU"
    return None


def vendor_environment(name: str, in_this_process: bool) -> str | None:
    """A vendor's package, in the environment that `tps setup` makes or in this one."""
    environment = ENVIRONMENTS[name]
    if environment.needs_gpu and not has_nvidia_gpu():
        return f"needs an NVIDIA GPU: on a machine with one, run `tps setup {name}`"
    if environment.compiles_kernels and (reason := why_cannot_compile()):
        return reason
    # A second release has no lesson. It is only raced, and the package that is installed here may be the first.
    package, _, release = environment.requirements[0].partition("==")
    if find_spec(package) and (environment.lesson or version(package) == release):
        return None
    if not ready_environment(name):
        return f"is not installed: run `tps setup {name}`"
    if in_this_process and environment.lesson:
        return "has its own environment: open its lesson with `tps lab`, or restart the kernel"
    return None
