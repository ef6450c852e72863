"""Several tokens times one matrix. The product is now a kernel of its own, between two small ones."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from helpers.mini.kernels.matvec import matvec, split_levels
from helpers.mini.kernels.overlap import overlapping, wait_for_inputs
from helpers.mini.model import Linear, Norm
from helpers.mini.quantized import SPAN, PackedLinear


@triton.jit
def norm_kernel(x, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    columns, row = tl.arange(0, BLOCK), tl.program_id(0) * WIDTH
    gain = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + row + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(out + row + columns, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, columns < WIDTH)


@triton.jit
def gate_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    columns, row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) * WIDTH
    wait_for_inputs(OVERLAP)
    gate = tl.load(gate_up + 2 * row + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + 2 * row + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def packed_matmul_kernel(
    x, words, levels, bias, residual, out, count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Unpacks one span of each row into registers, where the matrix units multiply it by all the tokens."""
    WORDS: tl.constexpr = SPAN * BITS // 32
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row_ids = tl.minimum(outputs, OUTPUTS - 1)[:, None]
    shifts = tl.arange(0, 32 // BITS)[None, :, None] * BITS
    wait_for_inputs(OVERLAP)
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for span in range(INPUTS // SPAN):
        packed = tl.load(words + row_ids * (INPUTS * BITS // 32) + span * WORDS + tl.arange(0, WORDS)[None, :])
        codes = tl.reshape((packed[:, None, :] >> shifts) & ((1 << BITS) - 1), [ROWS, SPAN])
        scale, zero = split_levels(tl.load(levels + row_ids * (INPUTS // GROUP) + span * SPAN // GROUP))
        values = tl.load(
            x + tokens[None, :] * INPUTS + span * SPAN + tl.arange(0, SPAN)[:, None], tokens[None, :] < count, 0
        )
        weights = ((codes.to(tl.float32) - zero) * scale).to(values.dtype)
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + row_ids).to(tl.float32)
    places, inside = (
        tokens[None, :] * OUTPUTS + outputs[:, None],
        (tokens[None, :] < count) & (outputs[:, None] < OUTPUTS),
    )
    if residual is not None:
        sums += tl.load(residual + places, inside).to(tl.float32)
    tl.store(out + places, sums, inside)


def packed_matmul(x: Tensor, linear: PackedLinear, residual: Tensor | None) -> Tensor:
    (count, inputs), outputs = x.shape, len(linear.weight)
    out = x.new_empty(count, outputs)
    tokens, rows = (32, 32) if count <= 32 or x.itemsize == 4 else (128, 64)
    packed_matmul_kernel[(triton.cdiv(count, tokens), triton.cdiv(outputs, rows))](
        x, linear.weight, linear.levels, linear.bias, residual, out, count,
        outputs, inputs, linear.bits, linear.group, SPAN, tokens, rows, **overlapping(x.device),
    )  # fmt: skip
    return out


def project(
    x: Tensor,
    linear: Linear | PackedLinear,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """What `matvec` computes, for x [T, inputs] with any T. It may overwrite `residual`."""
    (count, width), options = x.shape, overlapping(x.device)
    if count == 1:
        return matvec(x, linear, norm, residual, gated)
    if norm is not None:
        x, raw = torch.empty_like(x), x
        norm_kernel[(count,)](
            raw, norm.weight, x, norm.eps, width, triton.next_power_of_2(width), num_warps=8, **options
        )
    if isinstance(linear, PackedLinear):
        y = packed_matmul(x, linear, residual)
    elif residual is None:
        y = F.linear(x, linear.weight, linear.bias)
    else:
        y = (residual if linear.bias is None else residual + linear.bias).addmm_(x, linear.weight.T)
    if not gated:
        return y
    out = y.new_empty(count, y.shape[1] // 2)
    gate_kernel[(count, triton.cdiv(out.shape[1], 1024))](y, out, out.shape[1], 1024, **options)
    return out
