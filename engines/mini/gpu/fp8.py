"""Matmuls in 8-bit arithmetic (W8A8), which tensor cores do at twice the rate of 16 bits.

The weights have a scale for each row. The activations get one for each token, from its largest value.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini import rounding
from engines.mini.gpu.overlap import overlapping, wait_for_inputs
from engines.mini.gpu.packed import Fp8Linear

FP8_MAX = tl.constexpr(rounding.FP8_MAX)


class Fp8Tokens(NamedTuple):
    values: Tensor  # [T, W], fp8
    scales: Tensor  # [T, 1], fp32

    @classmethod
    def empty(cls, count: int, width: int, device: torch.device) -> "Fp8Tokens":
        values = torch.empty(count, width, dtype=torch.float8_e4m3fn, device=device)
        return cls(values, torch.empty(count, 1, device=device))


@triton.jit
def store_token(out, scales, values, WIDTH: tl.constexpr):
    """Store this program's token, whose `values` are 0 past WIDTH. If there are `scales`, it is scaled to fit fp8."""
    token = tl.program_id(0)
    columns = tl.arange(0, values.shape[0])
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / FP8_MAX
        tl.store(scales + token, scale)
        values *= 1 / scale
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def to_fp8_kernel(x, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, OVERLAP: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * WIDTH * (2 if GATED else 1)
    wait_for_inputs(OVERLAP)
    values = tl.load(row + columns, columns < WIDTH, 0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(row + WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    store_token(out, scales, values, WIDTH)


def to_fp8(x: Tensor, gated: bool = False) -> Fp8Tokens:
    """Quantize x [T, W], or if `gated` the SwiGLU of x [T, 2W]."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = Fp8Tokens.empty(len(x), width, x.device)
    block = triton.next_power_of_2(width)
    warps = 16 if block > 4096 else 8
    to_fp8_kernel[(len(x),)](x, *out, width, block, gated, num_warps=warps, **overlapping(x.device))
    return out


def fp8_matmul(x: Fp8Tokens, linear: Fp8Linear) -> Tensor:
    """[T, outputs] in bf16, from the vendor's kernel."""
    scales = linear.scales[None, :]
    return torch._scaled_mm(
        x.values, linear.weight.T, x.scales, scales, linear.bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )
