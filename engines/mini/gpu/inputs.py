"""A step's inputs, as named arrays of fixed size. A CUDA graph always reads the same addresses and the same shapes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engines.mini.paged import flatten
from engines.mini.sampling import Draw, SamplingParams, batch_settings
from engines.mini.sequence import Chunk

# A step is padded to the next of these sizes. A larger step gets no graph, because its kernels outlast their launches.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512)
LONG_CONTEXT = 640  # tokens
ON_DEVICE = -1  # stands for a sequence's newest token, when that has not reached the host yet


class StepShape(NamedTuple):
    """Steps of the same shape launch the same kernels, so they share one graph."""

    tokens: int
    tiles: int  # the attention kernel takes a tile at a time: some consecutive tokens of one sequence
    draws: int
    decode_only: bool  # no chunk is a prefill of several tokens, so each token is a tile of its own
    sampling: bool
    has_branches: bool  # a chain of draft tokens needs only the causal mask, and a tree needs its own
    long_context: bool


def step_inputs(chunks: list[Chunk], max_num_seqs: int, prefill_tile: int) -> tuple[StepShape, dict[str, np.ndarray]]:
    """The step's shape, and its inputs padded to that shape. Padding belongs to the spare batch slot `max_num_seqs`."""
    decode_only = all(chunk.is_decode or chunk.count == 1 for chunk in chunks)
    tile = 1 if decode_only else prefill_tile
    token_ids, batch_slots, tree_masks, tiles = list[int](), list[int](), list[int](), list[int]()
    cache_positions = list[int]()
    for chunk in chunks:
        for offset in range(0, chunk.count, tile):
            tiles += [len(token_ids) + offset, min(tile, chunk.count - offset)]  # its first token, and its length
        token_ids += chunk.token_ids() or [ON_DEVICE]
        cache_positions += range(chunk.start, chunk.end)
        batch_slots += [chunk.sequence.batch_slot] * chunk.count
        tree_masks += mask_bits(chunk)
    *_, draws, draw_rows = flatten(chunks)

    size = next((size for size in GRAPH_SIZES if size >= len(token_ids)), len(token_ids))
    # Leave room for the most that a step of this size can need, so that few shapes, and so few graphs, serve all steps.
    # Each sequence can add one partly filled tile, and one draw unless it has draft tokens.
    sequences = next(most for most in (1, min(32, max_num_seqs), max_num_seqs) if most >= len(chunks))
    shape = StepShape(
        tokens=size,
        tiles=size if decode_only else size // tile + sequences,
        draws=size if decode_only or len(draws) > sequences else sequences,
        decode_only=decode_only,
        sampling=any(draw.params.temperature for draw in draws),
        has_branches=any(tree_masks),
        long_context=decode_only and max(cache_positions) >= LONG_CONTEXT,
    )
    inputs = {
        "token_ids": padded(token_ids, shape.tokens),
        "cache_positions": padded(cache_positions, shape.tokens),
        "batch_slots": padded(batch_slots, shape.tokens, max_num_seqs),
        "tree_masks": padded(tree_masks, shape.tokens),
        "tiles": padded(tiles, 2 * shape.tiles),
        "draw_rows": padded(draw_rows, shape.draws),
        "draw_batch_slots": padded([batch_slots[row] for row in draw_rows], shape.draws, max_num_seqs),
    }
    if shape.sampling:
        inputs |= batch_settings(draws + [Draw(SamplingParams(), 0)] * (shape.draws - len(draws)))
    return shape, inputs


def mask_bits(chunk: Chunk) -> list[int]:
    """A tree's attention mask as one integer for each token. Bit n is set if it must not see the token n slots back."""
    mask = chunk.attention_mask()
    if mask is None:
        return [0] * chunk.count
    return [sum(1 << (node - other) for other in range(node) if not row[other]) for node, row in enumerate(mask)]


def padded(values: list[int], size: int, filler: int = 0) -> np.ndarray:
    return np.array(values + [filler] * (size - len(values)), np.int32)


class InputBuffer:
    """Named tensors that are views of one buffer on the device, so that a single copy fills them all."""

    def __init__(self, inputs: dict[str, np.ndarray], device: torch.device) -> None:
        # Each starts at a multiple of 16 bytes, because Triton compiles a kernel again for a pointer that does not.
        self.spans: dict[str, slice] = {}
        start = 0
        for name, array in inputs.items():
            self.spans[name] = slice(start, start + len(array))
            start += (len(array) + 3) // 4 * 4
        self.buffer = torch.empty(start, dtype=torch.int32, device=device)
        self.tensors: dict[str, Tensor] = {
            name: self.buffer[self.spans[name]].view(torch.from_numpy(array).dtype) for name, array in inputs.items()
        }
        self.fill(inputs)

    def fill(self, inputs: dict[str, np.ndarray]) -> None:
        staged = torch.empty(len(self.buffer), dtype=torch.int32, pin_memory=self.buffer.is_cuda)
        words = staged.numpy()
        for name, array in inputs.items():
            words[self.spans[name]] = array.view(np.int32)
        self.buffer.copy_(staged, non_blocking=True)
