"""One matmul for weights in fp32, in 16 bits, in 8 bits and in 4 bits. It keeps up with the memory in all of them."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32
from torch import Tensor, nn

from engines.mini.cpu import NATIVE_BF16
from engines.mini.cpu.compiling import compiled, kernel, run_threads, share_threads
from engines.mini.cpu.tasks import TASK, new_board, take_task
from engines.mini.cpu.tile import TILE, TOKENS_TOGETHER, Format, multiply_tiles, pack_codes, pack_floats
from engines.mini.cpu.vectors import CACHE_LINE
from engines.mini.rounding import Quantized

# Where a matrix starts in an int32 array of weights, and how to read it. A tile's `words` end with its bias, if any.
MATRIX = np.dtype([(name, np.int64) for name in ("start", "tiles", "words", "format", "inputs", "group", "biased")])
MANY_TOKENS = 256  # an estimate of how many repay unpacking a matrix for `_multiply_in_bf16`, which was never timed
ROW_PADDING = 16  # rows that are a power of two apart would compete for the same places in the CPU's cache


@kernel
def prepare(matrix: np.record, x: np.ndarray, row: np.ndarray) -> None:
    """Copy one token's input into `row`. For integer weights, write 16-bit codes, their scale, and each group's sum."""
    inputs = matrix["inputs"]
    if matrix["format"] < Format.INT8.value:
        for at in range(inputs):
            row[at] = x[at]
        return
    largest = np.int32(0)
    total = float32(0)
    bits = x.view(np.int32)  # without their signs, floats rank as their bits do, and integers compare in vectors
    for at in range(inputs):
        largest = max(largest, np.int32(bits[at] & 0x7FFFFFFF))
        total += abs(x[at])
    # The scale is the finest at which no code passes 16 bits, and no sum can pass 32. Weights stay under 128, so the
    # codes' sizes may add up to 2^31 / 128, less what rounding can add to each.
    scale = float32(max(np.int32(largest).view(np.float32) / 32000, total / (2**31 / 128 - inputs), 1e-30))
    codes = row.view(np.int16)
    for at in range(inputs):
        codes[at] = np.int32(np.rint(x[at] / scale))
    extras = row[inputs // 2 :]
    extras[0] = scale
    if matrix["format"] == Format.INT4.value:
        for group in range(inputs // matrix["group"]):
            own = codes[group * matrix["group"] :]
            code_sum = np.int32(0)
            for at in range(matrix["group"]):
                code_sum = np.int32(code_sum + own[at])
            extras[1 + group] = code_sum


@kernel
def multiply(
    board: np.ndarray, thread: int, weights: np.ndarray, matrix: np.record, rows: np.ndarray, y: np.ndarray
) -> None:
    """One phase: from the rows [T, ...] that `prepare` filled to y [T, out]."""
    together = TOKENS_TOGETHER[matrix["format"]]
    layout = matrix["words"], matrix["format"], matrix["inputs"], matrix["group"]
    tiles = weights[matrix["start"] :]
    # A task has one tile from each quarter of the matrix. A core fetches four streams of memory faster than one.
    tasks = -(-matrix["tiles"] // 4)
    while take_task(board, thread, tasks):
        task = board[thread, TASK]
        last = matrix["tiles"] - 1 - (matrix["tiles"] - 1 - task) % tasks  # a task with fewer tiles repeats this one
        # The task's weights come from memory once, and stay in the CPU's cache for the other tokens.
        for first in range(0, len(rows), together):
            inputs = rows[first : first + together]
            indices = range(task, task + 1 if len(inputs) == 1 else last + 1, tasks)  # one token takes all four at once
            for index in indices:
                chosen = index, min(index + tasks, last), min(index + 2 * tasks, last), last
                multiply_tiles(tiles, inputs, y[first:], chosen, layout)
        if matrix["biased"]:
            for index in range(task, last + 1, tasks):
                bias = tiles[(index + 1) * matrix["words"] - TILE :].view(np.float32)
                for token in range(len(rows)):
                    outputs = y[token, index * TILE :]
                    for lane in range(TILE):
                        outputs[lane] += bias[lane]


@kernel
def _linear(
    thread: int,
    board: np.ndarray,
    weights: np.ndarray,
    matrix: np.record,
    x: np.ndarray,
    rows: np.ndarray,
    y: np.ndarray,
) -> None:
    while take_task(board, thread, len(x)):
        token = board[thread, TASK]
        prepare(matrix, x[token], rows[token])
    multiply(board, thread, weights, matrix, rows, y)


@compiled
def linear(weights: np.ndarray, matrices: np.ndarray, x: np.ndarray, threads: int) -> np.ndarray:
    rows = np.empty((len(x), x.shape[1] + ROW_PADDING), np.float32)
    y = np.empty((len(x), matrices[0]["tiles"] * TILE), np.float32)
    run_threads(threads, _linear, (new_board(threads, 2), weights, matrices[0], x, rows, y))
    return y


def aligned_words(count: int) -> np.ndarray:
    """An int32 array that starts on a cache line. NumPy makes it, because it asks for huge pages for a large one."""
    spare = np.empty(count + CACHE_LINE // 4, np.int32)
    return spare[-spare.ctypes.data % CACHE_LINE // 4 :][:count]


class TiledLinear(nn.Module):
    """A layer of float weights, or of codes of so many `bits`. It multiplies in fp32 or in integers."""

    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None = None, bits: int = 8) -> None:
        super().__init__()
        if isinstance(weight, Tensor):
            self.outputs, self.inputs = weight.shape
            self.format, tiles = pack_floats(weight.detach())
            group = self.inputs
        else:
            self.outputs, self.inputs = weight[0].shape
            self.format, tiles = pack_codes(weight, bits)
            group = self.inputs // weight[1].shape[1]
        if bias is not None:
            padded = F.pad(bias.detach().float(), (0, -self.outputs % TILE))
            tiles = torch.cat([tiles, padded.view(torch.int32).view(-1, 1, TILE)], dim=1)
        self.tiles = tiles.numpy().ravel()
        self.matrix = np.array(
            [(0, len(tiles), tiles[0].numel(), self.format, self.inputs, group, bias is not None)], MATRIX
        )
        self.rounds_inputs = self.format >= Format.INT8

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:  # compiled code would read past the end
            raise ValueError(f"This layer takes {self.inputs} inputs, and was given {x.shape[-1]}.")
        if (
            NATIVE_BF16
            and x.dtype == torch.bfloat16
            and self.format == Format.BF16
            and x[..., 0].numel() >= MANY_TOKENS
        ):
            return self._multiply_in_bf16(x)
        inputs = np.ascontiguousarray(x.detach().float().numpy()).reshape(-1, self.inputs)
        y = linear(self.tiles, self.matrix, inputs, share_threads())
        return torch.from_numpy(y[:, : self.outputs].reshape(*x.shape[:-1], self.outputs)).to(x.dtype)

    def _multiply_in_bf16(self, x: Tensor) -> Tensor:
        """PyTorch's matmul uses a CPU's bf16 instructions, which do at least twice the arithmetic of its fp32 ones."""
        tiles = torch.from_numpy(self.tiles).view(int(self.matrix["tiles"][0]), -1, TILE)
        words = tiles.transpose(1, 2).flatten(0, 1)[: self.outputs].contiguous()  # [out, in / 2], and then any bias
        weight = words.view(torch.bfloat16)[:, : self.inputs]
        bias = words[:, -1].view(torch.float32).bfloat16() if self.matrix["biased"] else None
        return F.linear(x, weight, bias)
