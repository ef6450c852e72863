"""Turn a `PackedLinear`'s codes into floats on the GPU: a tile in registers, or the whole matrix in HBM.

Converting an integer to a float is slow. But the last bit of the bf16 128, or of the fp16 1,024, is worth exactly 1.
So a bitwise OR with a small code gives that base plus the code, and subtracting two such floats is exact too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini.gpu.packed import PackedLinear

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def shift_mask_or(shift: int, mask: int, base: int) -> str:
    """`((word >> shift) & mask) | base` in PTX, the GPU's assembly language, for the two words in one register."""
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {base * 0x10001}, 0xEA;"


@triton.jit
def base_plus(words, SHIFT: tl.constexpr, MASK: tl.constexpr, DTYPE: tl.constexpr):
    """Some bits of each word, added to the base. The result is in bf16 if DTYPE is, and otherwise in fp16."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    if INTERPRETED:
        floats = (((words >> SHIFT) & MASK) | BASE).to(tl.int16).to(HALF, bitcast=True)
    else:  # from the line above, the compiler makes three times as many instructions
        ptx: tl.constexpr = shift_mask_or(SHIFT, MASK, BASE)
        floats = tl.inline_asm_elementwise(ptx, "=r,r", [words], HALF.value, is_pure=True, pack=2)
    return floats


@triton.jit
def split_scale_zero(pairs):
    scales = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    return scales.to(tl.float32), (pairs >> 16).to(tl.int16)


@triton.jit
def unpack_codes(words, zeros, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """From packed words [rows, words] and their zero points [rows] to `code - zero` [rows, columns] in DTYPE."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    if BITS == 4:
        zeros = base_plus(zeros, 0, 0xF, DTYPE)[:, None]
        even = tl.join(base_plus(words, 0, 0xF, DTYPE) - zeros, base_plus(words, 8, 0xF, DTYPE) - zeros)
        odd = tl.join(base_plus(words, 4, 0xF, DTYPE) - zeros, base_plus(words, 12, 0xF, DTYPE) - zeros)
    else:  # bf16 has room for only 7 bits. In a signed byte the eighth bit is worth -128, so it is subtracted.
        even = base_plus(words, 0, 0x7F, DTYPE) - base_plus(words, 0, 0x80, DTYPE)
        odd = base_plus(words, 8, 0x7F, DTYPE) - base_plus(words, 8, 0x80, DTYPE)
    fields = tl.reshape(tl.join(even, odd), [ROWS, WORDS // 8, 8, 16 // BITS])  # [rows, runs, words, fields]
    return tl.reshape(tl.permute(fields, 0, 1, 3, 2), [ROWS, WORDS * 16 // BITS]).to(DTYPE)  # it only renames registers


@triton.jit
def dequantize_kernel(weight, scale_zero, out, outputs, inputs, BITS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.minimum(tl.program_id(1) * 64 + tl.arange(0, 64), outputs - 1)
    places = tl.program_id(0) * outputs + rows
    WORDS: tl.constexpr = COLUMNS * BITS // 16
    words = tl.load(weight + places[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    scales, zeros = split_scale_zero(tl.load(scale_zero + (places if BITS == 4 else rows)))
    codes = unpack_codes(words, zeros, BITS, tl.float32)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + rows[:, None] * inputs + columns[None, :], codes * scales[:, None])


def dequantize_matrix(linear: PackedLinear, dtype: torch.dtype) -> Tensor:
    slices, outputs, _ = linear.weight.shape
    out = linear.weight.new_empty(outputs, slices * linear.columns, dtype=dtype)
    grid = (slices, triton.cdiv(outputs, 64))
    dequantize_kernel[grid](linear.weight, linear.scale_zero, out, *out.shape, linear.bits, linear.columns)
    return out
