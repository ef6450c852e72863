"""What `Decoder.forward` and `logits` do, in one compiled call. Shapes are named as in `mini.model`."""

from typing import NamedTuple

import numpy as np
from numba import float32

from engines.mini.cpu.attention import attend, exp, merge
from engines.mini.cpu.compiling import bind, compiled, kernel, run_threads
from engines.mini.cpu.matmul import multiply, prepare
from engines.mini.cpu.tasks import TASK, take_task

PHASES_PER_LAYER = 10


class Weights(NamedTuple):
    tiles: np.ndarray  # every matrix, end to end
    matrices: np.ndarray  # a `MATRIX` for each layer's qkv, out, gate_up and down, and last for the head
    norms: np.ndarray  # [2 * layers + 1, W], in the order of their use
    qk_norm: np.ndarray  # [layers, H + G, D], or [layers, 0, D] without one
    windows: np.ndarray  # [layers]
    eps: float


class Step(NamedTuple):
    """Token t sees the cache's slots[t, :ends[t]], in the order of the text, and the last of them is its own."""

    x: np.ndarray  # [T, W]: the embeddings, which become the hidden states
    rope: np.ndarray  # [T, 2, D / 2]: cosines and sines
    slots: np.ndarray
    ends: np.ndarray
    draw_rows: np.ndarray  # the tokens that need logits
    logits: np.ndarray  # [draws, vocabulary]
    # The rest is working memory.
    activations: np.ndarray  # [T, ...]: the next matmul's input
    rows: np.ndarray  # [T, ...]: the same, as `prepare` leaves it
    y: np.ndarray  # [T, ...]: the last matmul's output
    scores: np.ndarray  # [threads, H, ...]
    parts: np.ndarray  # [T, splits, H, D + 2]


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
        key = qkv[(heads + head) * size :]
        value = key[kv_heads * size :]
        for at in range(size):
            keys[head, at] = key[at]
            values[head, at] = value[at]


@kernel
def swiglu(gate: np.ndarray, up: np.ndarray, y: np.ndarray) -> None:
    for at in range(len(gate)):
        y[at] = gate[at] / (float32(1) + exp(-gate[at])) * up[at]


@kernel
def _run_thread(thread: int, board: np.ndarray, model: Weights, cache: np.ndarray, step: Step) -> None:
    """Each `while` loop is a phase, and so is each `multiply`. Nothing is written outside of them."""
    x, rope, slots, ends, draw_rows, logits, activations, rows, y, scores, parts = step
    count, splits, heads, _ = parts.shape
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
            norm(x[token], model.norms[2 * layer], model.eps, activations[token])
            prepare(qkv, activations[token], rows[token])
        multiply(board, thread, model.tiles, qkv, rows, y)
        while take_task(board, thread, count):
            token = board[thread, TASK]
            own = slots[token, ends[token] - 1]
            rotate_and_store(y[token], heads, model.qk_norm[layer], model.eps, rope[token], keys[own], values[own])
        while take_task(board, thread, count * splits):  # with splits, one token can use every thread
            split, token = divmod(board[thread, TASK], count)
            seen = slots[token, max(0, ends[token] - model.windows[layer]) : ends[token]]
            piece = seen[len(seen) * split // splits : len(seen) * (split + 1) // splits]
            attend(y[token], keys, values, piece, scores[thread], parts[token, split])
        while take_task(board, thread, count):
            token = board[thread, TASK]
            merge(parts[token], activations[token])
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
    while take_task(board, thread, len(draw_rows)):
        draw = board[thread, TASK]
        add(x[draw_rows[draw]], y[draw_rows[draw]])
        norm(x[draw_rows[draw]], model.norms[-1], model.eps, activations[draw])
        prepare(head, activations[draw], rows[draw])
    multiply(board, thread, model.tiles, head, rows[: len(draw_rows)], logits)


@compiled
def run_step(board: np.ndarray, model: Weights, cache: np.ndarray, step: Step) -> None:
    run_threads(len(board) - 1, *bind(_run_thread, (board, model, cache, step)))
