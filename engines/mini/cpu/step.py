"""What `Decoder.forward` and `logits` do, in one compiled call. Shapes are named as in `mini.model`."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32

from engines.mini.cpu.attention import LANES, attend, exp, merge
from engines.mini.cpu.compiling import compiled, kernel, run_threads
from engines.mini.cpu.matmul import ROW_PADDING, multiply, prepare
from engines.mini.cpu.tasks import TASK, new_board, take_task
from engines.mini.cpu.tile import TILE

PHASES_PER_LAYER = 10
ID, POSITION, DRAW = range(3)  # the columns of `tokens`


class Weights(NamedTuple):
    embedding: np.ndarray
    frequencies: np.ndarray
    rope_gain: float
    tiles: np.ndarray  # every matrix, end to end
    matrices: np.ndarray  # a `MATRIX` for each layer's qkv, out, gate_up and down, and last for the head
    norms: np.ndarray  # [2 * layers + 1, W], in the order of their use
    qk_norm: np.ndarray  # [layers, H + G, D], or [layers, 0, D] without one
    windows: np.ndarray  # [layers]
    eps: float


class Memory(NamedTuple):
    x: np.ndarray  # [T, W]: the residual stream
    rope: np.ndarray  # [T, 2, D / 2]: cosines and sines
    activations: np.ndarray  # [T, ...]: the next matmul's input
    rows: np.ndarray  # [T, ...]: the same, as `prepare` leaves it
    y: np.ndarray  # [T, ...]: the last matmul's output
    scores: np.ndarray  # [threads, H, ...]
    parts: np.ndarray  # [T * splits, H, D + 2]
    states: np.ndarray  # [draws, W]
    logits: np.ndarray  # [draws, vocabulary and padding]


@kernel
def embed(model: Weights, token_id: int, position: int, x: np.ndarray, rope: np.ndarray) -> None:
    copy(model.embedding[token_id], x)
    for at in range(len(model.frequencies)):
        angle = float32(position) * model.frequencies[at]
        rope[0, at] = model.rope_gain * np.cos(angle)
        rope[1, at] = model.rope_gain * np.sin(angle)


@kernel
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] = source[at]


@kernel
def norm(x: np.ndarray, weight: np.ndarray, eps: float, y: np.ndarray) -> None:
    squares = float32(0)
    for at in range(len(weight)):
        squares += x[at] * x[at]
    gain = float32(1 / np.sqrt(squares / len(weight) + eps))
    for at in range(len(weight)):
        y[at] = x[at] * gain * weight[at]


@kernel
def add(x: np.ndarray, y: np.ndarray) -> None:
    for at in range(len(x)):
        x[at] += y[at]


@kernel
def rotate_and_store(
    qkv: np.ndarray, heads: int, qk_norm: np.ndarray, eps: float, rope: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> None:
    """Turn one token's queries and keys in place. Its slot of the cache is `keys` and `values`, each [G, D]."""
    kv_heads, size = keys.shape
    for head in range(heads + kv_heads):
        low = qkv[head * size :]
        high = low[size // 2 :]
        if len(qk_norm):
            norm(low, qk_norm[head], eps, low)
        for at in range(size // 2):
            turned = low[at] * rope[0, at] - high[at] * rope[1, at]
            high[at] = high[at] * rope[0, at] + low[at] * rope[1, at]
            low[at] = turned
    for head in range(kv_heads):
        copy(qkv[(heads + head) * size :], keys[head])
        copy(qkv[(heads + kv_heads + head) * size :], values[head])


@kernel
def swiglu(gate: np.ndarray, up: np.ndarray, y: np.ndarray) -> None:
    for at in range(len(gate)):
        y[at] = gate[at] / (float32(1) + exp(-gate[at])) * up[at]


@kernel
def _run_thread(
    thread: int,
    board: np.ndarray,
    model: Weights,
    cache: np.ndarray,
    tokens: np.ndarray,
    slots: np.ndarray,
    memory: Memory,
) -> None:
    """Each `while` loop is a phase, and so is each `multiply`. Nothing is written outside of them."""
    x, rope, activations, rows, y, scores, parts, states, logits = memory
    count = len(tokens)
    splits = len(parts) // count
    heads = parts.shape[1]
    for layer in range(len(model.windows)):
        qkv = model.matrices[4 * layer]
        out = model.matrices[4 * layer + 1]
        gate_up = model.matrices[4 * layer + 2]
        down = model.matrices[4 * layer + 3]
        keys = cache[0, layer]
        values = cache[1, layer]

        while take_task(board, thread, count):
            token = board[thread, TASK]
            if layer:
                add(x[token], y[token])  # the output of the previous layer's FFN
            else:
                embed(model, tokens[token, ID], tokens[token, POSITION], x[token], rope[token])
            norm(x[token], model.norms[2 * layer], model.eps, activations[token])
            prepare(qkv, activations[token], rows[token])
        multiply(board, thread, model.tiles, qkv, rows, y)
        while take_task(board, thread, count):
            token = board[thread, TASK]
            own = slots[token, tokens[token, POSITION]]
            rotate_and_store(y[token], heads, model.qk_norm[layer], model.eps, rope[token], keys[own], values[own])
        while take_task(board, thread, len(parts)):  # with splits, one token can use every thread
            split, token = divmod(board[thread, TASK], count)
            end = tokens[token, POSITION] + 1
            seen = slots[token, max(0, end - model.windows[layer]) : end]
            piece = seen[len(seen) * split // splits : len(seen) * (split + 1) // splits]
            attend(y[token], keys, values, piece, scores[thread], parts[token * splits + split])
        while take_task(board, thread, count):
            token = board[thread, TASK]
            merge(parts[token * splits : (token + 1) * splits], activations[token])
            prepare(out, activations[token], rows[token])
        multiply(board, thread, model.tiles, out, rows, y)

        while take_task(board, thread, count):
            token = board[thread, TASK]
            add(x[token], y[token])
            norm(x[token], model.norms[2 * layer + 1], model.eps, activations[token])
            prepare(gate_up, activations[token], rows[token])
        multiply(board, thread, model.tiles, gate_up, rows, y)
        while take_task(board, thread, count):
            token = board[thread, TASK]
            swiglu(y[token, : down["inputs"]], y[token, down["inputs"] :], activations[token])
            prepare(down, activations[token], rows[token])
        multiply(board, thread, model.tiles, down, rows, y)

    head = model.matrices[-1]
    while take_task(board, thread, count):
        token = board[thread, TASK]
        draw = tokens[token, DRAW]
        if draw >= 0:
            add(x[token], y[token])
            copy(x[token], states[draw])
            norm(x[token], model.norms[-1], model.eps, activations[draw])
            prepare(head, activations[draw], rows[draw])
    multiply(board, thread, model.tiles, head, rows[: len(logits)], logits)


@compiled
def run_step(
    model: Weights, cache: np.ndarray, tokens: np.ndarray, slots: np.ndarray, states: np.ndarray, threads: int
) -> np.ndarray:
    """Fill in the hidden `states` of the draws, and return their logits. A token's DRAW is its row of those, or -1.

    A token sees its row of `slots` up to its position, in the order of the text. The last of them is its own.
    Only one array is returned, because if Ctrl+C comes while Numba builds a tuple, it turns into a SystemError.
    """
    count = len(tokens)
    heads = model.matrices[1]["inputs"] // cache.shape[-1]
    widest = 0
    for matrix in model.matrices[:-1]:
        widest = max(widest, matrix["inputs"], matrix["tiles"] * TILE)
    splits = threads // math.gcd(count, threads)  # so that the threads get equal numbers of attention's tasks
    memory = Memory(
        x=np.empty((count, model.embedding.shape[1]), np.float32),
        rope=np.empty((count, 2, len(model.frequencies)), np.float32),
        activations=np.empty((count, widest), np.float32),
        rows=np.empty((count, widest + ROW_PADDING), np.float32),
        y=np.empty((count, widest), np.float32),
        scores=np.empty((threads, heads, slots.shape[1] + LANES), np.float32),
        parts=np.empty((count * splits, heads, cache.shape[-1] + 2), np.float32),
        states=states,
        logits=np.empty((len(states), model.matrices[-1]["tiles"] * TILE), np.float32),
    )
    board = new_board(threads, PHASES_PER_LAYER * (len(model.windows) + 1))
    run_threads(threads, _run_thread, (board, model, cache, tokens, slots, memory))
    return memory.logits
