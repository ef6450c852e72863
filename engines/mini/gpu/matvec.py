"""One token times one matrix, with the norm before it and the activation or residual after it in the same kernel.

A program owns a few rows. Each of its threads (lanes) reads 16 bytes of every row at a time and keeps its own sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini.gpu.dequantize import split_scale_zero
from engines.mini.gpu.overlap import overlapping, wait_for_inputs
from engines.mini.gpu.packed import AnyLinear, PackedLinear
from engines.mini.model import RMSNorm


@triton.jit
def load_weights(
    weight, row_ids, start, MATRIX_ROWS: tl.constexpr, LENGTH: tl.constexpr, SLICE: tl.constexpr,
    LANES: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    """[rows, LANES, EACH] of a matrix whose rows have LENGTH items. If it is packed, they lie in slices of SLICE."""
    items = start + tl.arange(0, LANES * EACH)[None, :]
    if SLICE == LENGTH:
        offsets = row_ids[:, None] * LENGTH + items
    else:
        offsets = (items // SLICE * MATRIX_ROWS + row_ids[:, None]) * SLICE + items % SLICE
    tile = tl.load(weight + offsets, items < LENGTH, 0, eviction_policy="evict_first")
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
def load_scale_zero(
    scale_zero, row_ids, start, MATRIX_ROWS: tl.constexpr, LENGTH: tl.constexpr, GROUP: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """Each lane's scale and zero point, [rows, LANES], still together in an int32. A GROUP is counted in items."""
    groups = tl.minimum(start + tl.arange(0, LANES) * 4, LENGTH - 1) // GROUP
    places = groups[None, :] * MATRIX_ROWS + row_ids[:, None]
    flat = tl.load(scale_zero + tl.reshape(places, [places.numel]))  # a flat load keeps the lanes in order
    return tl.reshape(flat, places.shape)


@triton.jit
def code_times(items, values, BIT: tl.constexpr, BITS: tl.constexpr):
    """The code that starts at that bit of each int32, times the values, times 2^-49.

    Converting an integer to a float is slow. But the bits of any n below 2^24, read as a float, already are
    n * 2^-149. So the code is masked where it lies, and the values, which all rows share, make up for its place.
    """
    SHIFT: tl.constexpr = BIT // 24 * 8  # only the top byte has to move
    code = (items >> SHIFT) & ((2**BITS - 1) << (BIT - SHIFT))
    return code.to(tl.float32, bitcast=True) * (values * 2.0 ** (100 - BIT + SHIFT))


@triton.jit
def packed_dot(items, pair, x, norm, start, INPUTS: tl.constexpr, LANES: tl.constexpr, BITS: tl.constexpr):
    """Each lane's sum of (code - zero) * scale * input, and its inputs' squares. An item is two packed words."""
    words = 2 * start + tl.arange(0, LANES * 8)
    columns = words // 8 * (128 // BITS) + words % 8  # of each word's first field; see `packed.pack_words`
    if BITS == 8:
        items ^= -0x7F7F7F80  # 0x80808080, which turns signed bytes back into codes
    dots = tl.zeros(items.shape, tl.float32)
    totals = tl.zeros([1, LANES, 4], tl.float32)
    all_squares = tl.zeros([1, LANES, 8], tl.float32)
    for field in tl.static_range(16 // BITS):
        values, squares = load_inputs(x, norm, columns + field * 8, INPUTS, LANES)
        low, high = tl.split(tl.reshape(values, [1, LANES, 4, 2]))
        dots += code_times(items, low, field * BITS, BITS)
        dots += code_times(items, high, 16 + field * BITS, BITS)
        totals += low + high
        all_squares += squares
    scale, zero = split_scale_zero(pair)
    return scale * (tl.sum(dots, 2) * 2.0**49 - zero.to(tl.float32) * tl.sum(totals, 2)), all_squares


@triton.jit
def matvec_kernel(
    x, weight, scale_zero, bias, norm, residual, out, eps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, BITS: tl.constexpr, SLICE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row_ids = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if GATED:  # each gate row beside its up row
        row_ids = tl.minimum(row_ids // 2, OUTPUTS - 1) + row_ids % 2 * OUTPUTS
    else:
        row_ids = tl.minimum(row_ids, OUTPUTS - 1)
    LENGTH: tl.constexpr = INPUTS if scale_zero is None else INPUTS * BITS // 32
    MATRIX_ROWS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    GROUP: tl.constexpr = SLICE if BITS == 4 else LENGTH
    EACH: tl.constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth

    tile = load_weights(weight, row_ids, 0, MATRIX_ROWS, LENGTH, SLICE, LANES, EACH)
    if scale_zero is not None:
        pair = load_scale_zero(scale_zero, row_ids, 0, MATRIX_ROWS, LENGTH, GROUP, LANES)
    wait_for_inputs(OVERLAP)
    sums = tl.zeros([ROWS, LANES], tl.float32)
    all_squares = tl.zeros([1, LANES, EACH if scale_zero is None else 8], tl.float32)
    for start in range(0, LENGTH, LANES * EACH):
        ahead = start + LANES * EACH  # these weights are on their way while the last ones are multiplied
        following = load_weights(weight, row_ids, ahead, MATRIX_ROWS, LENGTH, SLICE, LANES, EACH)
        if scale_zero is None:
            values, squares = load_inputs(x, norm, start + tl.arange(0, LANES * EACH), INPUTS, LANES)
            sums += tl.sum(tile.to(tl.float32) * values, 2)
        else:
            next_pair = load_scale_zero(scale_zero, row_ids, ahead, MATRIX_ROWS, LENGTH, GROUP, LANES)
            dots, squares = packed_dot(tile, pair, x, norm, start, INPUTS, LANES, BITS)
            sums += dots
            pair = next_pair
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


def tiling(outputs: int, row_bytes: int, bits: int) -> tuple[int, int]:
    """Rows and warps per program, tuned on an H100. Narrower codes take more rows, to share each input's upkeep."""
    rows, warps = {4: (16, 4), 8: (4, 2) if outputs > 4096 else (8, 4)}.get(bits, (4, 8))
    return rows, min(warps, triton.next_power_of_2(triton.cdiv(row_bytes, 512)))


def matvec(
    x: Tensor,
    linear: AnyLinear,
    norm: RMSNorm | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """`residual + linear(norm(x))` for x [1, inputs]. If `gated`, the halves of the matmul give `silu(gate) * up`."""
    weight = linear.weight
    scale_zero = None
    bits = 8 * weight.itemsize
    if isinstance(linear, PackedLinear):
        weight = weight.view(torch.int32)
        scale_zero = linear.scale_zero
        bits = linear.bits
    outputs = weight.shape[-2]
    out = x.new_empty(1, outputs // 2 if gated else outputs)
    rows, warps = tiling(outputs, weight.nbytes // outputs, bits)
    matvec_kernel[(triton.cdiv(outputs, rows),)](
        x, weight, scale_zero, linear.bias, norm and norm.weight, residual, out, norm.eps if norm else 0.0,
        out.shape[1], x.shape[1], gated, bits, weight.shape[-1], rows, 32 * warps,
        num_warps=warps, num_stages=1, **overlapping(x.device),
    )  # fmt: skip
    return out
