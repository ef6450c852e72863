"""How these kernels are compiled, and how many threads run them."""

import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engines.mini.cpu.vectors import INDEX

SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
FILL_VECTORS = {"reassoc", "contract", "nsz", "arcp"}  # sums may be reordered, and infinities still count
OPTIONS: dict[str, Any] = {"fastmath": FILL_VECTORS, "error_model": "numpy", "no_cfunc_wrapper": True}
ENTRY = ir.FunctionType(ir.VoidType(), [INDEX, INDEX])  # it takes a thread's number and the address of its arguments


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls. It cannot allocate, so threads never contend for a reference count."""
    return numba.njit(function, _nrt=False, no_cpython_wrapper=True, **OPTIONS)


def compiled(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It is compiled for this processor on its first call, and kept on disk."""
    # Numba's cache would miss an edit to a kernel in another file, and would mix up code with and without index checks.
    function.__qualname__ += f"_{SOURCES:x}_{numba.config.BOUNDSCHECK}"
    return numba.njit(function, cache=True, nogil=True, **OPTIONS)


@intrinsic
def _call(_: Any, entry: Any, thread: Any, arguments: Any) -> Any:
    def write(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], ENTRY.as_pointer()), values[1:])

    return types.void(types.int64, types.int64, types.int64), write


@numba.njit(parallel=True)
def _call_in_parallel(threads: int, entry: int, arguments: int) -> None:
    if threads == 1:
        _call(entry, 0, arguments)
    else:
        for thread in numba.prange(threads):
            _call(entry, thread, arguments)


@intrinsic
def run_threads(typing: Any, threads: Any, function: Any, arguments: Any) -> Any:
    """for thread in prange(threads): function(thread, *arguments)

    It makes that call by address, because Numba compiles whatever a `prange` loop calls by name four more times.
    """
    wanted = function.get_call_type(typing, (types.int64, *arguments), {})
    callee = function.dispatcher.overloads[wanted.args]
    launcher = _call_in_parallel.get_compile_result(types.void(types.int64, types.int64, types.int64))

    def write(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        stored = cgutils.alloca_once_value(builder, values[2])
        entry = ir.Function(builder.module, ENTRY, f"entry_{function.dispatcher.__name__}")
        entry.linkage = "internal"
        body = ir.IRBuilder(entry.append_basic_block())
        loaded = cgutils.unpack_tuple(body, body.load(body.inttoptr(entry.args[1], stored.type)))
        context.call_internal_no_propagate(body, callee.fndesc, wanted, [entry.args[0], *loaded])
        body.ret_void()
        context.add_linking_libs([callee.library, launcher.library])
        addresses = [builder.ptrtoint(pointer, INDEX) for pointer in (entry, stored)]
        context.call_internal(builder, launcher.fndesc, launcher.signature, [values[0], *addresses])

    return types.void(types.int64, function, arguments), write


def share_threads(most: int = sys.maxsize) -> int:
    """Use as many threads as PyTorch does, up to `most`, and return that number."""
    wanted = torch.get_num_threads()
    numba.set_num_threads(threads := min(wanted, most, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != wanted:  # on Linux they share OpenMP, which Numba resets as it starts
        torch.set_num_threads(wanted)
    return threads
