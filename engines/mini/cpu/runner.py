"""Run a scheduler's steps on a CPU in compiled code. Long prompts take the eager path, with the same matmuls."""

import math
from typing import Any

import numpy as np
import torch

from engines.mini.cpu.attention import LANES
from engines.mini.cpu.compiling import share_threads
from engines.mini.cpu.matmul import ROW_PADDING, TiledLinear, aligned_words
from engines.mini.cpu.sampling import sample_compiled
from engines.mini.cpu.step import PHASES_PER_LAYER, Step, Weights, run_step
from engines.mini.cpu.tasks import new_board
from engines.mini.model import Decoder
from engines.mini.paged import EagerRunner, flatten, slots_of
from engines.mini.sampling import SamplingParams, choose
from engines.mini.sequence import Chunk, Sequence

# PyTorch's attention shares each key among many queries, so it is the faster one for many tokens with a long context.
FEW_TOKENS = 32
SHORT_CONTEXT = 384


def linears_of(model: Any) -> list[Any]:
    layers = [linear for block in model.blocks for linear in (block.qkv, block.out, block.gate_up, block.down)]
    return [*layers, model.head]


def can_compile(model: Decoder) -> bool:
    tiled = all(isinstance(linear, TiledLinear) for linear in linears_of(model))
    return tiled and model.config.head_dim % LANES == 0 and model.embedding.dtype == torch.float32


def weights_of(model: Any) -> Weights:
    """Move every matrix into one array, which the layers then share with the compiled step."""
    linears = linears_of(model)
    tiles = aligned_words(sum(len(linear.tiles) for linear in linears))
    matrices = np.concatenate([linear.matrix for linear in linears])
    start = 0
    for index, linear in enumerate(linears):
        place = tiles[start : start + len(linear.tiles)]
        place[:] = linear.tiles
        linear.tiles = place
        matrices["start"][index] = start
        start += len(place)
    norms = [norm.weight for block in model.blocks for norm in (block.attention_norm, block.ffn_norm)]
    no_norm = torch.empty(0, model.config.head_dim)
    qk_norms = [no_norm if block.qk_norm is None else block.qk_norm.weight for block in model.blocks]
    windows = [model.config.windows[block.index] or 2**31 for block in model.blocks]
    return Weights(
        tiles,
        matrices,
        norms=torch.stack([*norms, model.norm.weight]).numpy(),
        qk_norm=torch.stack(qk_norms).numpy(),
        windows=np.array(windows, np.int64),
        eps=float(model.config.norm_eps),
    )


def visible_slots(chunks: list[Chunk], ends: np.ndarray) -> np.ndarray:
    """[T, longest context]: the slots that each token attends to."""
    slots = np.empty((len(ends), max(chunk.end for chunk in chunks)), np.int64)
    first = 0
    for chunk in chunks:
        stored = slots_of(chunk.sequence, np.arange(chunk.end))
        slots[first : first + chunk.count, : chunk.end] = stored
        for row, visible in enumerate(chunk.attention_mask() or [], start=first):
            slots[row, chunk.start : ends[row]] = stored[chunk.start :][visible]
        first += chunk.count
    return slots


class CompiledRunner(EagerRunner):
    """It uses NumPy, because reading the weights empties the CPU's caches, and PyTorch's calls are then slow."""

    def __init__(self, model: Decoder, blocks: int, max_num_seqs: int = 32) -> None:
        self.weights = weights_of(model)
        self.embedding = model.embedding.numpy()
        self.frequencies = model.frequencies.numpy()
        *layers, head = linears_of(model)
        self.widest = max(max(linear.inputs, linear.padded_outputs) for linear in layers) + ROW_PADDING
        self.padded_vocabulary = head.padded_outputs
        super().__init__(model, blocks, max_num_seqs)
        # One made-up step makes Numba compile now, and not in the middle of a reply.
        self.run([Chunk(Sequence([], 1, SamplingParams(temperature=1.0), reply=[0], block_table=[0]), 0, 1)])

    def run(self, chunks: list[Chunk]) -> list[int]:
        if any(chunk.count > FEW_TOKENS and chunk.end > SHORT_CONTEXT for chunk in chunks):
            return super().run(chunks)
        config = self.model.config
        threads = share_threads()
        token_ids, positions, draws, draw_rows = flatten(chunks)
        count = len(token_ids)
        ends = np.array(positions, np.int64) + 1
        slots = visible_slots(chunks, ends)
        angles = np.array(positions, np.float32)[:, None] * self.frequencies
        splits = threads // math.gcd(count, threads)  # so that the threads get equal numbers of tasks
        activations, rows, y = np.empty((3, count, self.widest), np.float32)
        step = Step(
            x=self.embedding[token_ids],
            rope=np.stack([np.cos(angles), np.sin(angles)], axis=1) * self.model.rope_gain,
            slots=slots,
            ends=ends,
            draw_rows=np.array(draw_rows, np.int64),
            logits=np.empty((len(draws), self.padded_vocabulary), np.float32),
            activations=activations,
            rows=rows,
            y=y,
            scores=np.empty((threads, config.heads, slots.shape[1] + LANES), np.float32),
            parts=np.empty((count, splits, config.heads, config.head_dim + 2), np.float32),
        )
        board = new_board(threads, PHASES_PER_LAYER * (config.layers + 1))
        run_step(board, self.weights, self.cache.numpy(), step)
        self.hidden_states = torch.from_numpy(step.x[step.draw_rows])
        if not draws:
            return []
        return choose(torch.from_numpy(step.logits[:, : len(self.embedding)]), draws, sample_compiled)
