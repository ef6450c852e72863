"""One token times a matrix of floats, with the norm before it and the activation or residual after it in one kernel.

A program owns a few rows. Each of its threads (lanes) reads 16 bytes of every row at a time and keeps its own sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from engines.mini.gpu.overlap import overlapping, wait_for_inputs
from engines.mini.gpu.packed import AnyLinear
from engines.mini.model import RMSNorm


@triton.jit
def load_weights(weight, row_ids, start, LENGTH: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr):
    """[rows, LANES, EACH] of a matrix with LENGTH items in a row."""
    items = start + tl.arange(0, LANES * EACH)[None, :]
    tile = tl.load(weight + row_ids[:, None] * LENGTH + items, items < LENGTH, 0, eviction_policy="evict_first")
    return tl.reshape(tile, [row_ids.shape[0], LANES, EACH])


@triton.jit
def load_inputs(x, norm, columns, INPUTS: tl.constexpr, LANES: tl.constexpr):
    """Inputs times the norm's weight, and their squares. The norm's division can wait until the sums are done."""
    values = tl.load(x + columns, columns < INPUTS, 0).to(tl.float32)
    squares = values * values
    if norm is not None:
        values *= tl.load(norm + columns, columns < INPUTS, 0).to(tl.float32)
    EACH: tl.constexpr = columns.shape[0] // LANES
    return tl.reshape(values, [1, LANES, EACH]), tl.reshape(squares, [1, LANES, EACH])


@triton.jit
def matvec_kernel(
    x, weight, bias, norm, residual, out, eps, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row_ids = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if GATED:  # each gate row beside its up row
        row_ids = tl.minimum(row_ids // 2, OUTPUTS - 1) + row_ids % 2 * OUTPUTS
    else:
        row_ids = tl.minimum(row_ids, OUTPUTS - 1)
    EACH: tl.constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth

    tile = load_weights(weight, row_ids, 0, INPUTS, LANES, EACH)
    wait_for_inputs(OVERLAP)
    sums, all_squares = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([1, LANES, EACH], tl.float32)
    for start in range(0, INPUTS, LANES * EACH):
        following = load_weights(weight, row_ids, start + LANES * EACH, INPUTS, LANES, EACH)  # in flight meanwhile
        values, squares = load_inputs(x, norm, start + tl.arange(0, LANES * EACH), INPUTS, LANES)
        sums += tl.sum(tile.to(tl.float32) * values, 2)
        all_squares += squares
        tile = following

    y = tl.sum(sums, 1)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(tl.sum(tl.sum(all_squares, 2), 1), 0) / INPUTS + eps)
    if bias is not None:
        y += tl.load(bias + row_ids).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, [ROWS // 2, 2]))
        y = gate * tl.sigmoid(gate) * up
    outputs = tl.program_id(0) * y.shape[0] + tl.arange(0, y.shape[0])
    if residual is not None:
        y += tl.load(residual + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + outputs, y, outputs < OUTPUTS)


def matvec(
    x: Tensor, linear: AnyLinear, norm: RMSNorm | None = None, residual: Tensor | None = None, gated: bool = False
) -> Tensor:
    """`residual + linear(norm(x))` for x [1, inputs]. If `gated`, the halves of the matmul give `silu(gate) * up`."""
    weight = linear.weight
    out = x.new_empty(1, len(weight) // 2 if gated else len(weight))
    rows = 4  # this and the 8 warps were tuned on an H100
    warps = min(8, triton.next_power_of_2(triton.cdiv(weight[0].nbytes, 512)))
    matvec_kernel[(triton.cdiv(len(weight), rows),)](
        x, weight, linear.bias, norm and norm.weight, residual, out, norm.eps if norm else 0.0,
        out.shape[1], x.shape[1], gated, rows, 32 * warps, num_warps=warps, num_stages=1, **overlapping(x.device),
    )  # fmt: skip
    return out
