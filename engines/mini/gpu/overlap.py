"""Keep HBM busy between kernels, on Hopper and later: a kernel may start while the one before it finishes.

NVIDIA calls that programmatic dependent launch.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

# Triton has no function for a prefetch, so it is written in PTX, the GPU's assembly language. Only thread 0 asks.
PREFETCH_PAGE = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
    "@first cp.async.bulk.prefetch.L2.global [$1], 4096; }"
)


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr, START_NEXT: tl.constexpr = True) -> None:
    """Before this line a kernel may read only what no kernel writes, such as weights."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    if START_NEXT:
        start_next(OVERLAP)


@triton.jit
def prefetch(data, size, OVERLAP: tl.constexpr) -> None:
    """All programs together ask for the first `size` bytes of `data` to be copied from HBM to the L2 cache."""
    if OVERLAP:
        program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        programs = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
        for page in range(program, size // 4096, programs):
            tl.inline_asm_elementwise(PREFETCH_PAGE, "=r,l", [data + page * 4096], tl.int32, is_pure=False, pack=1)


@functools.cache
def overlapping(device: torch.device) -> dict[str, Any]:
    """The launch options that go with `wait_for_inputs`."""
    on_gpu = device.type == "cuda" and not triton.knobs.runtime.interpret  # the interpreter takes a GPU's tensors too
    if on_gpu and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}
