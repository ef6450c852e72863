"""The residual stream on a GPU, where adding to it and normalizing it cost as few launches as possible."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini.gpu.elementwise import fused_rms_norm
from engines.mini.gpu.fp8 import Fp8Tokens, store_token
from engines.mini.gpu.matmul import gated_matmul, matmul, takes_fp8, takes_matvec
from engines.mini.gpu.matvec import matvec
from engines.mini.gpu.overlap import overlapping, wait_for_inputs
from engines.mini.gpu.packed import AnyLinear
from engines.mini.gpu.skinny import sum_parts
from engines.mini.model import RMSNorm


@triton.jit(do_not_specialize=["splits"])
def add_rms_norm_kernel(
    x, parts, gain, out, scales, splits, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """Add a matmul's partial sums to one token of x, in place, and write that token's RMSNorm to `out`."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * WIDTH + columns
    gains = tl.load(gain + columns, columns < WIDTH, 0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + offsets, columns < WIDTH, 0).to(tl.float32)
    values += sum_parts(parts + offsets, columns < WIDTH, splits, tl.num_programs(0) * WIDTH)
    tl.store(x + offsets, values, columns < WIDTH)
    store_token(out, scales, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, WIDTH)


def add_rms_norm(x: Tensor, parts: Tensor, norm: RMSNorm, fp8: bool) -> Tensor | Fp8Tokens:
    count, width = x.shape
    out = Fp8Tokens.empty(count, width, x.device) if fp8 else torch.empty_like(x)
    values, scales = out if isinstance(out, Fp8Tokens) else (out, None)
    block = triton.next_power_of_2(width)
    add_rms_norm_kernel[(count,)](
        x, parts, norm.weight, values, scales, len(parts), norm.eps, width, block,
        num_warps=min(max(block // 256, 1), 16), **overlapping(x.device),
    )  # fmt: skip
    return out


class ResidualStream:
    """The hidden states x [T, W], which it overwrites. Each layer reads them through a norm, and adds to them, twice.

    For one token in floats, `matvec` does both. Otherwise an addition waits for the next norm, and shares its kernel.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.pending: Tensor | None = None  # partial sums [splits, T, W] that are still to be added

    def project(self, norm: RMSNorm, linear: AnyLinear, split: bool = True) -> Tensor:
        """`linear(norm(x))`, as partial sums [splits, T, outputs]."""
        if self._fits_matvec(linear):
            return matvec(self.x, linear, norm)[None]
        return matmul(self._normalized(norm, linear), linear, split)

    def project_gated(self, norm: RMSNorm, linear: AnyLinear) -> Tensor | Fp8Tokens:
        """`swiglu(linear(norm(x)))`."""
        if self._fits_matvec(linear):
            return matvec(self.x, linear, norm, gated=True)
        return gated_matmul(self._normalized(norm, linear), linear)

    def add(self, linear: AnyLinear, inputs: Tensor | Fp8Tokens) -> None:
        """`x += linear(inputs)`."""
        if self._fits_matvec(linear) and isinstance(inputs, Tensor):
            self.x = matvec(inputs, linear, residual=self.x)
        else:
            self.pending = matmul(inputs, linear)

    def total(self) -> Tensor:
        if self.pending is None:
            return self.x
        return (self.x + self.pending.sum(0)).to(self.x.dtype)

    def _fits_matvec(self, linear: AnyLinear) -> bool:
        return self.pending is None and takes_matvec(len(self.x), linear)

    def _normalized(self, norm: RMSNorm, linear: AnyLinear) -> Tensor | Fp8Tokens:
        parts, self.pending = self.pending, None
        if parts is None:
            return fused_rms_norm(self.x, norm.weight, norm.eps)
        return add_rms_norm(self.x, parts, norm, fp8=takes_fp8(len(self.x), linear))
