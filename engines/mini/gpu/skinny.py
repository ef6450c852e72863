"""A skinny matmul: a few tokens times a large matrix of floats, or of 8-bit or 4-bit weights.

Its time is that of reading the matrix, so quantized weights become floats only in registers, on their way to the
tensor cores, as in Marlin. The weights are the left operand, because only that one may come from registers, and
because the right one may be much narrower.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini.gpu import tiling
from engines.mini.gpu.dequantize import split_scale_zero, unpack_codes
from engines.mini.gpu.overlap import overlapping, prefetch, start_next, wait_for_inputs
from engines.mini.gpu.packed import AnyLinear, PackedLinear
from engines.mini.model import Decoder, linears_of

PREFETCH_BYTES = 3 * 2**20  # of the next matrix, while HBM would be idle; more than this delays the kernels between
MAX_SPLITS = tl.constexpr(tiling.MAX_SPLITS)


@triton.jit
def sum_parts(first_part, mask, splits, stride):
    """For the kernel that follows a matmul: add up its partial sums, which lie `stride` items apart."""
    total = tl.load(first_part, mask, 0).to(tl.float32)
    if first_part.dtype.element_ty == tl.float32:  # sums in 16 bits are already whole
        for split in tl.static_range(1, MAX_SPLITS):  # unrolled, so that all the loads are in flight at once
            total += tl.load(first_part + split * stride, tl.where(mask, split, MAX_SPLITS) < splits, 0)
    return total


@triton.jit(do_not_specialize=["count", "prefetch_bytes"])
def skinny_matmul_kernel(
    x, weight, scales, bias, out, count, outputs, inputs, following, prefetch_bytes,
    BITS: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program multiplies TOKENS tokens by ROWS rows, over one split of the columns.

    `scales` is a `PackedLinear`'s `scale_zero`, an `Fp8Linear`'s `scales`, or None for floats.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    PACKED: tl.constexpr = weight.dtype.element_ty == tl.int16
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    rows = tl.minimum(tl.program_id(2) * ROWS + tl.arange(0, ROWS), outputs - 1)
    if GATED:  # each gate row beside its up row
        rows = rows // 2 + rows % 2 * (outputs // 2)
    columns = split * COLUMNS + tl.arange(0, COLUMNS)
    x_pointers = x + tokens * inputs + columns[:, None]
    if PACKED:
        WORDS: tl.constexpr = COLUMNS * BITS // 16
        weight_pointers = weight + (split * outputs + rows[:, None]) * WORDS + tl.arange(0, WORDS)[None, :]
    else:
        weight_pointers = weight + rows[:, None] * inputs + columns[None, :]
    # Another matmul follows the gated one. If it started now, its programs would crowd onto the SMs that have room.
    wait_for_inputs(OVERLAP, START_NEXT=not GATED)

    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for turn in tl.range(0, tl.cdiv(tl.cdiv(inputs, COLUMNS) - split, splits), num_stages=STAGES):
        skipped = turn * splits  # slices of columns since this program's first
        if PACKED:
            values = tl.load(x_pointers + skipped * COLUMNS, tokens < count, 0.0)
            zeros = None
            if BITS == 4:
                group_scales, zeros = split_scale_zero(tl.load(scales + split * outputs + rows + skipped * outputs))
            tile = unpack_codes(tl.load(weight_pointers + skipped * outputs * WORDS), zeros, BITS, DTYPE)
        else:
            inside = columns < inputs - skipped * COLUMNS
            values = tl.load(x_pointers + skipped * COLUMNS, (tokens < count) & inside[:, None], 0.0)
            tile = tl.load(weight_pointers + skipped * COLUMNS, inside[None, :], 0.0)
            if BITS == 8:
                tile = tile.to(tl.float16).to(tl.float32).to(DTYPE)  # the hardware's quick way from fp8 to bf16
        if BITS == 4:  # scaling a group's sums rounds no weight, and with few tokens it is also less work
            sums += tl.dot(tile, values, input_precision="ieee") * group_scales[:, None]
        else:
            sums = tl.dot(tile, values, sums, input_precision="ieee")
    start_next(OVERLAP)
    prefetch(following, prefetch_bytes, OVERLAP)

    if BITS == 8:
        row_scales = tl.load(scales + rows)
        if PACKED:
            row_scales, _ = split_scale_zero(row_scales)
        sums *= row_scales[:, None]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    y = tl.trans(sums)
    width = outputs
    if GATED:
        gate, up = tl.split(tl.reshape(y, [TOKENS, ROWS // 2, 2]))
        y = gate * tl.sigmoid(gate) * up
        width = outputs // 2
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    results = tl.program_id(2) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + (split * count + tokens) * width + results, y, (tokens < count) & (results < width))


def link_for_prefetch(model: Decoder) -> None:
    """Tell each linear layer which weights are read after its own."""
    for linear, following in itertools.pairwise(linears_of(model)):
        linear.following = following.weight


def skinny_matmul(x: Tensor, linear: AnyLinear, gated: bool = False, split: bool = True) -> Tensor:
    """`linear(x)` for x [T, inputs], as partial sums [splits, T, outputs] that the next kernel adds up.

    A few thousand rows alone would leave most of the GPU idle, so the columns are divided too. This is called split-K.
    """
    count, inputs = x.shape
    weight = linear.weight
    outputs = weight.shape[-2]
    bits = 8 * weight.nbytes // (outputs * inputs)
    scales = getattr(linear, "scales", None)
    columns = 128 if bits == 8 else 64
    if isinstance(linear, PackedLinear):
        scales = linear.scale_zero
        columns = linear.columns
    most_tokens = count if x.itemsize == 2 else min(count, 32)  # more in fp32 would not fit in shared memory
    tiles = tiling.choose(most_tokens, outputs, inputs, bits)
    stages = tiling.fitting_stages(tiles, columns, bits, x)
    split = split and not gated
    splits = min(tiles.splits, triton.cdiv(inputs, 4 * columns)) if split else 1
    out = x.new_empty(splits, count, outputs // 2 if gated else outputs, dtype=torch.float32 if split else x.dtype)
    following = getattr(linear, "following", None)
    prefetch_bytes = 0 if following is None else min(following.nbytes, PREFETCH_BYTES)
    following = (weight if following is None else following).view(torch.uint8)
    grid = (triton.cdiv(count, tiles.tokens), splits, triton.cdiv(outputs, tiles.rows))
    skinny_matmul_kernel[grid](
        x, weight, scales, linear.bias, out, count, outputs, inputs, following, prefetch_bytes, bits, gated,
        tiles.tokens, tiles.rows, columns, stages, num_warps=tiles.warps, **overlapping(x.device),
    )  # fmt: skip
    return out
