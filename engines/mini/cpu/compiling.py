"""How these kernels are compiled, and how many threads run them."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch

SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
FILL_VECTORS = {"reassoc", "contract", "nsz", "arcp"}  # sums may be reordered, and infinities still count
OPTIONS: dict[str, Any] = {"fastmath": FILL_VECTORS, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls. It cannot allocate, so threads never contend for a reference count."""
    return numba.njit(function, _nrt=False, no_cpython_wrapper=True, **OPTIONS)


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """A function that Python calls. It is compiled for this processor on its first call, and kept on disk."""
    # Numba's cache would miss an edit to a kernel in another file, and would mix up code with and without index checks.
    function.__qualname__ += f"_{SOURCES:x}_{numba.config.BOUNDSCHECK}"
    return numba.njit(function, cache=True, nogil=True, **OPTIONS, **options)


def threaded(function: Callable[..., Any]) -> Any:
    """The same, and its `prange` loop starts the threads."""
    return compiled(function, parallel=dict.fromkeys(["reduction", "inplace_binop", "setitem", "numpy"], False))


def share_threads() -> int:
    """Use as many threads as PyTorch does, and return that number."""
    wanted = torch.get_num_threads()
    numba.set_num_threads(threads := min(wanted, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != wanted:  # on Linux they share OpenMP, which Numba resets as it starts
        torch.set_num_threads(wanted)
    return threads
