"""Attention for one token, which sees a list of the cache's slots. Shapes are named as in `mini.model`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.core import cgutils
from numba.extending import intrinsic

from engines.mini.cpu.compiling import kernel
from engines.mini.cpu.vectors import CACHE_LINE, FLOAT, INDEX, Code, prefetch

LANES = 8  # the floats in a vector, and also the slots that are taken together


@kernel
def exp(x: float) -> float:
    """Right to six digits, with x held between -87 and 87. The C library's takes one number at a time."""
    x = float32(min(max(x, float32(-87)), float32(87)))
    power = np.rint(x * float32(1 / np.log(2)))
    rest = x - power * float32(np.log(2))
    series = float32(1)
    for term in range(6, 0, -1):
        series = float32(1) + series * rest * float32(1 / term)
    # e^x is e^rest * 2^power, and a float's power of two is the field that starts at bit 23.
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)


def _heads_in_cache(code: Code) -> list[ir.Value]:
    """The addresses of cache[slot, kv_head] for the first LANES slots. A shorter list repeats its last slot."""
    builder = code.builder
    last = builder.sub(code.length(3), INDEX(1))
    indices = [builder.select(builder.icmp_signed("<", last, INDEX(at)), last, INDEX(at)) for at in range(LANES)]
    return [code.address(2, builder.load(code.address(3, index)), code.values[4], 0) for index in indices]


@intrinsic
def score_keys(_: Any, q: Any, scores: Any, keys: Any, slots: Any, kv_head: Any) -> Any:
    """scores[:LANES] = keys[slots[:LANES], kv_head] @ q"""

    def write(*arguments: Any) -> None:
        code = Code(*arguments)
        builder = code.builder
        keys = _heads_in_cache(code)
        variables = [code.zeros(FLOAT, LANES) for _ in keys]
        with cgutils.for_range_slice(builder, INDEX(0), code.length(0), INDEX(LANES)) as (at, _):
            q = code.load(code.address(0, at), FLOAT, LANES)
            for key, variable in zip(keys, variables, strict=True):
                code.add_to(variable, builder.fmul(q, code.load(code.advance(key, at, 4), FLOAT, LANES)))
        sums = [builder.load(variable) for variable in variables]
        while len(sums) > 1:  # adding neighbouring lanes turns two vectors into one
            sums = [
                builder.fadd(code.shuffle(a, range(0, 2 * LANES, 2), b), code.shuffle(a, range(1, 2 * LANES, 2), b))
                for a, b in zip(sums[::2], sums[1::2], strict=True)
            ]
        code.store(sums[0], code.address(1, 0))

    return types.void(q, scores, keys, slots, types.int64), write


@intrinsic
def add_values(_: Any, output: Any, weights: Any, values: Any, slots: Any, kv_head: Any) -> Any:
    """output += weights[:LANES] @ values[slots[:LANES], kv_head]"""

    def write(*arguments: Any) -> None:
        code = Code(*arguments)
        builder = code.builder
        values = _heads_in_cache(code)
        weights = [code.broadcast(code.address(1, index), LANES) for index in range(LANES)]
        with cgutils.for_range_slice(builder, INDEX(0), code.length(0), INDEX(LANES)) as (at, _):
            total = code.load(code.address(0, at), FLOAT, LANES)
            for value, weight in zip(values, weights, strict=True):
                total = builder.fadd(total, builder.fmul(weight, code.load(code.advance(value, at, 4), FLOAT, LANES)))
            code.store(total, code.address(0, at))

    return types.void(output, weights, values, slots, types.int64), write


@kernel
def _prefetch_next(cache: np.ndarray, slots: np.ndarray, head: int, heads: int) -> None:
    """Each head asks for a part of the next LANES slots, so that the memory is busy while the core computes."""
    for index in range(LANES + head, min(2 * LANES, len(slots)), heads):
        first = cache[slots[index], 0]
        for at in range(0, cache.shape[1] * cache.shape[2], CACHE_LINE // 4):
            prefetch(first, at)


@kernel
def attend(
    qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, scores: np.ndarray, part: np.ndarray
) -> None:
    """Each head's row of `part` [H, D + 2] gets its weighted values, its best score and its sum of weights."""
    heads = len(part)
    size = keys.shape[2]
    group = heads // keys.shape[1]
    shrink = float32(1) / np.sqrt(float32(size))
    for start in range(0, len(slots), LANES):
        for head in range(heads):
            _prefetch_next(keys, slots[start:], head, heads)
            score_keys(qkv[head * size : (head + 1) * size], scores[head, start:], keys, slots[start:], head // group)
    for head in range(heads):
        row = scores[head]
        best = float32(-1e30)
        for index in range(len(slots)):
            best = max(best, row[index])
        total = float32(0)
        for index in range(len(slots)):
            row[index] = exp((row[index] - best) * shrink)
            total += row[index]
        for index in range(len(slots), len(slots) + LANES):  # the repeats of the last slot must not count
            row[index] = 0
        for at in range(size):
            part[head, at] = 0
        part[head, size] = best * shrink
        part[head, size + 1] = total
    for start in range(0, len(slots), LANES):
        for head in range(heads):
            _prefetch_next(values, slots[start:], head, heads)
            add_values(part[head, :size], scores[head, start:], values, slots[start:], head // group)


@kernel
def merge(parts: np.ndarray, output: np.ndarray) -> None:
    """Join the parts [splits, H, D + 2] of one token's context into output [H * D], as Flash-Decoding does."""
    splits, heads, size = parts.shape
    size -= 2
    for head in range(heads):
        best = float32(-1e30)
        for split in range(splits):
            best = max(best, parts[split, head, size])
        total = float32(0)
        for split in range(splits):
            total += parts[split, head, size + 1] * exp(parts[split, head, size] - best)
        own = output[head * size :]
        for at in range(size):
            own[at] = 0
        for split in range(splits):
            share = exp(parts[split, head, size] - best) / total
            for at in range(size):
                own[at] += share * parts[split, head, at]
