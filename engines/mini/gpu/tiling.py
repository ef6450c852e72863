"""How a skinny matmul is divided among programs. The choices were tuned on an H100."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

MAX_SPLITS = 8
LARGE = 2**25  # weights; a matrix with more can fill the GPU even when each program takes twice the rows


class Tiling(NamedTuple):
    tokens: int  # for each program
    rows: int  # for each program
    splits: int  # programs that share those rows, each with some of the columns
    warps: int
    stages: int  # tiles that are on their way from HBM at once


@functools.cache
def choose(count: int, outputs: int, inputs: int, bits: int) -> Tiling:
    """More rows in a program share each load of the tokens, but they leave fewer programs to fill the GPU."""
    tokens = min(max(triton.next_power_of_2(count), 16), 128)
    rows = 64
    warps = 4
    wanted_programs = 256 if tokens < 128 else 192
    if bits == 4 and tokens < 128 and outputs * inputs > LARGE:
        rows = 128
    elif bits == 8 and tokens > 32:
        rows = 128
        warps = 8
        wanted_programs = 256 if tokens == 64 and inputs > outputs else 128
    programs = triton.cdiv(count, tokens) * triton.cdiv(outputs, rows)
    splits = min(triton.next_power_of_2(triton.cdiv(wanted_programs, programs)), MAX_SPLITS)
    stages = 4 if tokens <= 32 and programs <= 256 else 3  # all programs should fit in shared memory at once
    return Tiling(tokens, rows, splits, warps, stages)


def fitting_stages(tiles: Tiling, columns: int, bits: int, x: Tensor) -> int:
    """Each stage has a tile of tokens and one of weights in shared memory, of which many cards have only 99 KB."""
    stage_bytes = columns * (tiles.tokens * x.itemsize + tiles.rows * bits // 8)
    if x.itemsize == 4:  # without the tensor cores, the dequantized tile passes through shared memory too
        return 1
    return max(min(tiles.stages, shared_memory(x.device) // stage_bytes), 1)


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 0
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block_optin - 4096  # the scales take some
