"""Run a scheduler's steps on a CPU in compiled code. Long prompts take the eager path, with the same matmuls."""

import time
from typing import Any

import numpy as np
import torch

from engines.mini.blocks import BLOCK
from engines.mini.cpu.attention import LANES
from engines.mini.cpu.matmul import TiledLinear, aligned_words
from engines.mini.cpu.sampling import sample_compiled
from engines.mini.cpu.step import Weights, run_step
from engines.mini.cpu.tasks import ThreadCount
from engines.mini.model import Decoder, linears_of
from engines.mini.paged import EagerRunner, flatten
from engines.mini.sampling import SamplingParams, choose
from engines.mini.sequence import Chunk, Sequence

# PyTorch's attention shares each key among many queries, so it is the faster one for many tokens with a long context.
FEW_TOKENS = 32
SHORT_CONTEXT = 384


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
        embedding=model.embedding.numpy(),
        frequencies=model.frequencies.numpy(),
        rope_gain=model.rope_gain,
        tiles=tiles,
        matrices=matrices,
        norms=torch.stack([*norms, model.norm.weight]).numpy(),
        qk_norm=torch.stack(qk_norms).numpy(),
        windows=np.array(windows, np.int64),
        eps=float(model.config.norm_eps),
    )


class CompiledRunner(EagerRunner):
    """It makes few calls to NumPy and PyTorch. Reading the weights empties the CPU's caches, so each call is slow."""

    def __init__(self, model: Decoder, blocks: int, max_num_seqs: int = 32) -> None:
        self.weights = weights_of(model)
        self.thread_count = ThreadCount()
        super().__init__(model, blocks, max_num_seqs)
        # One made-up step makes Numba compile now, and not in the middle of a reply.
        self.run([Chunk(Sequence([], 1, SamplingParams(temperature=1.0), reply=[0], block_table=[0]), 0, 1)])
        self.thread_count = ThreadCount()  # compiling used one core, which says nothing of the others

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        self.block_slots = np.arange(blocks * BLOCK, dtype=np.int64).reshape(blocks, BLOCK)

    def run(self, chunks: list[Chunk]) -> list[int]:
        if any(chunk.count > FEW_TOKENS and chunk.end > SHORT_CONTEXT for chunk in chunks):
            return super().run(chunks)
        token_ids, positions, draws, draw_rows = flatten(chunks)
        vocabulary = len(self.weights.embedding)
        if min(token_ids) < 0 or max(token_ids) >= vocabulary:  # compiled code would read past the end
            raise IndexError(f"A token id is outside this model's vocabulary of {vocabulary:,}.")
        draw_of = {row: draw for draw, row in enumerate(draw_rows)}
        tokens = np.array([(token_ids[row], at, draw_of.get(row, -1)) for row, at in enumerate(positions)], np.int64)
        slots = self._visible_slots(chunks, positions)
        states = np.empty((len(draws), self.model.config.width), np.float32)

        started = time.perf_counter()
        cpu_started = time.process_time()
        threads = self.thread_count.choose(started)
        logits = run_step(self.weights, self.cache.numpy(), tokens, slots, states, threads)
        now = time.perf_counter()
        self.thread_count.record(threads, now, now - started, time.process_time() - cpu_started)

        self.hidden_states = torch.from_numpy(states)
        if not draws:
            return []
        return choose(torch.from_numpy(logits[:, :vocabulary]), draws, sample_compiled)

    def _visible_slots(self, chunks: list[Chunk], positions: list[int]) -> np.ndarray:
        """[T, longest context]: the slots that each token attends to."""
        slots = np.empty((len(positions), max(chunk.end for chunk in chunks)), np.int64)
        first = 0
        for chunk in chunks:
            stored = self.block_slots.take(chunk.sequence.block_table, axis=0).ravel()[: chunk.end]
            slots[first : first + chunk.count, : chunk.end] = stored
            for row, visible in enumerate(chunk.attention_mask() or [], start=first):
                slots[row, chunk.start : positions[row] + 1] = stored[chunk.start :][visible]
            first += chunk.count
        return slots
