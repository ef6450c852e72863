"""Run a scheduler's steps in plain PyTorch, on any device. A step's tokens lie end to end, with no padding."""

import torch
from torch import Tensor

from helpers.mini.blocks import BLOCK, blocks_for
from helpers.mini.cache import attention
from helpers.mini.model import Decoder
from helpers.mini.sampling import choose
from helpers.mini.scheduler import Chunk, Tokens


class EagerRunner:
    runs_ahead = False

    def __init__(self, model: Decoder, blocks: int, seats: int = 32) -> None:
        self.model, self.seats = model, seats
        self.allocate(blocks)

    def allocate(self, blocks: int) -> None:
        config, like = self.model.config, self.model.embedding
        self.keys: tuple[Tensor, ...] = ()
        self.values: tuple[Tensor, ...] = ()  # let go of the old cache first
        shape = (config.layers, blocks * BLOCK, config.kv_heads, config.head_dim)
        self.keys, self.values, self.blocks = like.new_empty(shape).unbind(), like.new_empty(shape).unbind(), blocks

    @torch.inference_mode()
    def start(self, chunks: list[Chunk]) -> Tokens:
        tokens, positions, last_of_chunk = [], [], []
        for chunk in chunks:
            sequence, start, count = chunk
            tokens += sequence.prompt[start : start + count] or sequence.reply[-1:]
            positions += range(start, start + count)
            last_of_chunk += [len(tokens) - 1] * chunk.gives_token
        inputs = torch.tensor([[tokens], [positions]], device=self.model.embedding.device)
        hidden = self.model(inputs[0], inputs[1], PagedStep(self, chunks))
        samplers = [chunk.sequence.sampler for chunk in chunks if chunk.gives_token]
        return choose(self.model.logits(hidden[0, last_of_chunk]), samplers).tolist


class PagedStep:
    """The cache as one step sees it. All its indices and masks are worked out once, for every layer to use."""

    def __init__(self, runner: EagerRunner, chunks: list[Chunk]) -> None:
        self.runner, self.windows = runner, runner.model.config.windows
        self.device = runner.model.embedding.device
        self.counts = [chunk.count for chunk in chunks]
        written = [
            sequence.table[position // BLOCK] * BLOCK + position % BLOCK
            for sequence, start, count in chunks
            for position in range(start, start + count)
        ]
        self.written = self._index(written)
        self.read = [self._slots(sequence.table, start + count) for sequence, start, count in chunks]
        self.masks = {window: [self._mask(chunk, window) for chunk in chunks] for window in set(self.windows)}

    def _index(self, slots: list[int]) -> slice | Tensor:
        """Slots that happen to lie in a row need no gathering."""
        in_a_row = slots == list(range(slots[0], slots[0] + len(slots)))
        return slice(slots[0], slots[-1] + 1) if in_a_row else torch.tensor(slots, device=self.device)

    def _slots(self, table: list[int], length: int) -> slice | Tensor:
        return self._index(
            [block * BLOCK + at for block in table[: blocks_for(length)] for at in range(BLOCK)][:length]
        )

    def _mask(self, chunk: Chunk, window: int | None) -> Tensor | None:
        end = chunk.start + chunk.count
        if (window or end) >= end and (chunk.start == 0 or chunk.count == 1):
            return None
        age = torch.arange(chunk.start, end, device=self.device)[:, None] - torch.arange(end, device=self.device)
        return (age >= 0) & (age < (window or end))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.runner.keys[layer], self.runner.values[layer]  # [slots, G, D]
        keys[self.written], values[self.written] = k[0], v[0]
        mixed = [
            attention(queries, _gather(keys, slots), _gather(values, slots), mask)
            for queries, slots, mask in zip(
                q.split_with_sizes(self.counts, 1), self.read, self.masks[self.windows[layer]], strict=True
            )
        ]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed, dim=1)


def _gather(cache: Tensor, slots: slice | Tensor) -> Tensor:
    """[1, G, S, D]"""
    return (cache[None, slots] if isinstance(slots, slice) else cache.index_select(0, slots)[None]).transpose(1, 2)
