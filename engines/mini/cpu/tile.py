"""The matmul's innermost loop, and the order in which it reads the weights.

A tile is the weights of TILE neighbouring outputs. It is stored as lines of 32 bits for each output, which hold 1
weight in fp32, 2 in 16 bits, 4 in 8 bits or 8 in 4 bits. Whatever the format, the loop is:

    for line in tile:
        for weights in unpack(line):  # in registers
            for token in tokens:
                sums[token, :] += weights * the token's next input  # all TILE outputs at once

Integer weights meet 16-bit integer inputs, two at a time, and each group of them begins with a line of scales.
"""

from enum import IntEnum
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from engines.mini.cpu.vectors import CACHE_LINE, FEATURES, FLOAT, HALF, INDEX, INT8, INT16, INT32, TRIPLE, Code
from engines.mini.rounding import Quantized

TILE = 32 if "+avx512bw" in FEATURES else 16  # as many sums as two of x86's vector registers hold
LINE = 4 * TILE  # bytes
PREFETCH_DISTANCE = 2048  # bytes
CONVERTS_FP16 = "+f16c" in FEATURES or TRIPLE.startswith(("aarch64", "arm64"))

Addresses = list[ir.Value]


class Format(IntEnum):
    FP32 = 0
    BF16 = 1
    FP16 = 2
    INT8 = 3
    INT4 = 4


WEIGHTS_PER_WORD = (1, 2, 2, 4, 8)  # by format
TOKENS_TOGETHER = (6, 6, 6, 4, 4)  # as many as leave room in 16 registers for unpacking the weights


def _tiled(matrix: Tensor) -> Tensor:
    """From [out, columns] to [tiles, columns, TILE]. Zeros fill the last tile."""
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % TILE))
    return padded.unflatten(0, (-1, TILE)).transpose(1, 2).contiguous()


def pack_floats(weight: Tensor) -> tuple[Format, Tensor]:
    """The format, and the tiles as int32 [tiles, lines, TILE]. No weight changes its value."""
    weight = weight.contiguous()
    in_pairs = weight.shape[1] % 2 == 0
    if in_pairs and weight.dtype == torch.bfloat16:
        return Format.BF16, _tiled(weight.view(torch.int32))
    if in_pairs and weight.dtype == torch.float16 and CONVERTS_FP16:
        return Format.FP16, _tiled(weight).view(-1, weight.shape[1] // 2, 2 * TILE).view(torch.int32)
    return Format.FP32, _tiled(weight.float().view(torch.int32))


def pack_codes(quantized: Quantized, bits: int) -> tuple[Format, Tensor]:
    codes, scales, zeros = quantized
    headers = scales.float().contiguous().view(torch.int32)
    if bits == 8:
        pairs = (codes ^ 128).contiguous().view(torch.int16)  # as signed bytes, they need no zero point
        lines = _tiled(pairs).view(-1, codes.shape[1] // 4, 2 * TILE).view(torch.int32)
        return Format.INT8, torch.cat([_tiled(headers), lines], dim=1)
    headers = headers & ~0xF | zeros  # a scale came from 16 bits, so its lowest bits are free for the zero point
    # Of eight codes, the even ones fill the word's low half and the odd ones its high half.
    eights = codes.unflatten(1, (-1, 8))
    words = (eights[..., [0, 4, 1, 5]] | eights[..., [2, 6, 3, 7]] << 4).contiguous().view(torch.int32)
    groups = torch.cat([headers[..., None], words.view(*headers.shape, -1)], dim=2)
    return Format.INT4, _tiled(groups.flatten(1))


def _unpack(code: Code, form: Format, line: ir.Value, part: int) -> ir.Value:
    """The weights of a line that meet one 32-bit word of the input: TILE floats, or TILE pairs of integers."""
    builder = code.builder
    floats = ir.VectorType(FLOAT, TILE)
    if form == Format.FP32:
        return code.load(line, FLOAT, TILE)
    if form == Format.BF16:  # a bf16 is the high half of an fp32
        words = code.load(line, INT32, TILE)
        widened = builder.and_(words, words.type(-(2**16))) if part else builder.shl(words, words.type(16))
        return builder.bitcast(widened, floats)
    if form == Format.FP16:
        return builder.fpext(code.load(code.advance(line, part, LINE // 2), HALF, TILE), floats)
    if form == Format.INT8:
        pairs = code.load(code.advance(line, part, LINE // 2), INT8, 2 * TILE)
    else:
        halves = code.load(line, INT16, 2 * TILE)
        pairs = builder.and_(builder.lshr(halves, halves.type(4 * part)), halves.type(0xF))
    return builder.sext(pairs, ir.VectorType(INT32, 2 * TILE))


def _times_input(code: Code, weights: ir.Value, word: ir.Value) -> ir.Value:
    builder = code.builder
    if weights.type.element == FLOAT:
        return builder.fmul(weights, code.broadcast(word, TILE))
    inputs = builder.sext(code.shuffle(code.load(word, INT16, 2), [0, 1] * TILE), weights.type)
    terms = builder.mul(weights, inputs)
    # Multiplying, then adding neighbours, is one instruction on x86: vpmaddwd.
    return builder.add(code.shuffle(terms, range(0, 2 * TILE, 2)), code.shuffle(terms, range(1, 2 * TILE, 2)))


def _sum_lines(code: Code, form: Format, tiles: Addresses, lines: ir.Value, rows: Addresses) -> list[ir.Value]:
    """The loop at the top of this file. It returns the sums of each tile with each token's row of inputs."""
    builder = code.builder
    integers = form >= Format.INT8
    parts = WEIGHTS_PER_WORD[form] // (2 if integers else 1)
    sums = [[code.zeros(INT32 if integers else FLOAT, TILE) for _ in rows] for _ in tiles]
    with cgutils.for_range(builder, lines) as loop:
        for tile, tile_sums in zip(tiles, sums, strict=True):
            line = code.advance(tile, loop.index, LINE)
            if len(tiles) == 1:  # with several streams, the CPU's own prefetcher does better when it is left alone
                for offset in range(0, LINE, CACHE_LINE):
                    code.prefetch(code.advance(line, PREFETCH_DISTANCE + offset))
            for part in range(parts):
                weights = _unpack(code, form, line, part)
                for row, total in zip(rows, tile_sums, strict=True):
                    word = code.advance(code.advance(row, loop.index, 4 * parts), 4 * part)
                    code.add_to(total, _times_input(code, weights, word))
    return [builder.load(total) for tile_sums in sums for total in tile_sums]


def _sum_groups(
    code: Code, form: Format, tiles: Addresses, inputs: ir.Value, group: ir.Value, rows: Addresses
) -> list[ir.Value]:
    """Each group adds scale * (sum of code * input - zero point * sum of inputs). `prepare` lays out the rows."""
    builder = code.builder
    floats = ir.VectorType(FLOAT, TILE)
    lines = builder.udiv(group, INDEX(WEIGHTS_PER_WORD[form]))
    extras = [code.advance(row, inputs, 2) for row in rows]
    sums = [code.zeros(FLOAT, TILE) for _ in product(tiles, rows)]
    with cgutils.for_range(builder, builder.udiv(inputs, group)) as loop:
        first_line = builder.mul(loop.index, builder.add(lines, INDEX(1)))
        headers = [code.advance(tile, first_line, LINE) for tile in tiles]
        group_rows = [code.advance(row, builder.mul(loop.index, group), 2) for row in rows]
        exact_sums = _sum_lines(code, form, [code.advance(header, LINE) for header in headers], lines, group_rows)
        for (header, extra), exact, total in zip(product(headers, extras), exact_sums, sums, strict=True):
            words = code.load(header, INT32, TILE)
            term = builder.sitofp(exact, floats)
            if form == Format.INT4:
                zeros = builder.sitofp(builder.and_(words, words.type(0xF)), floats)
                input_sum = code.broadcast(code.advance(code.advance(extra, 4), loop.index, 4), TILE)
                term = builder.fsub(term, builder.fmul(zeros, input_sum))
            scales = builder.bitcast(builder.and_(words, words.type(~0xF)), floats)
            code.add_to(total, builder.fmul(term, scales))
    input_scales = [code.broadcast(extra, TILE) for _, extra in product(tiles, extras)]
    return [builder.fmul(builder.load(total), scale) for total, scale in zip(sums, input_scales, strict=True)]


@intrinsic
def multiply_tiles(_: Any, weights: Any, x: Any, y: Any, chosen: Any, layout: Any) -> Any:
    """Fill the columns of y = x @ weights that belong to the first of the chosen tiles, or for one token to them all.

    x has up to TOKENS_TOGETHER rows. The layout is (the words in a tile, its format, its inputs, those in a group).
    """

    def write(*arguments: Any) -> None:
        code = Code(*arguments)
        builder = code.builder
        chosen = cgutils.unpack_tuple(builder, code.values[3])
        words, wanted, inputs, group = cgutils.unpack_tuple(builder, code.values[4])

        def write_loop(form: Format, tokens: int, indices: list[ir.Value]) -> None:
            tiles = [code.address(0, builder.mul(index, words)) for index in indices]
            rows = [code.address(1, token, 0) for token in range(tokens)]
            if form >= Format.INT8:
                sums = _sum_groups(code, form, tiles, inputs, group, rows)
            else:
                sums = _sum_lines(code, form, tiles, builder.udiv(inputs, INDEX(WEIGHTS_PER_WORD[form])), rows)
            for (index, token), total in zip(product(indices, range(tokens)), sums, strict=True):
                code.store(total, code.address(2, token, builder.mul(index, INDEX(TILE))))

        # Each format and number of tokens gets a loop of its own, because registers cannot be chosen at run time.
        for form in Format:
            if form == Format.FP16 and not CONVERTS_FP16:
                continue
            with builder.if_then(builder.icmp_signed("==", wanted, INDEX(int(form)))):
                for tokens in range(1, TOKENS_TOGETHER[form] + 1):
                    with builder.if_then(builder.icmp_signed("==", code.length(1), INDEX(tokens))):
                        write_loop(form, tokens, chosen if tokens == 1 else chosen[:1])

    return types.void(weights, x, y, chosen, layout), write
