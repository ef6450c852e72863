"""From a padded batch to Hugging Face's two outputs, computing only the real tokens."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.albert import runtimes
from helpers.albert.model import FusedAlbert, frozen
from helpers.albert.packing import Tokens, checked
from helpers.albert.scheduler import busiest_share, fill_rows, schedule
from helpers.errors import CourseError
from helpers.machine import default_dtype, dtype_name

CALL_TOKENS = 8  # reading the weights for one more call costs as much as this many tokens, for each thread
MOST_UNEVEN = 1.12  # about what threads lose by waiting for each other inside one call
Run = Callable[[Tensor], Tensor]


def rounded_up(size: int, least_step: int = 1) -> int:
    """Within about 3% of `size`, so that similar batches share a CUDA graph."""
    step = max(least_step, 1 << max(size.bit_length() - 6, 0))
    return -(-size // step) * step


class PackedAlbert:
    """Call it as you would an `AlbertModel`. It returns the sequence output, zero at padding, and the pooled output."""

    def __init__(self, model: Any, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        kind = getattr(getattr(model, "config", None), "model_type", None)
        if kind != "albert" or getattr(model, "pooler", None) is None:
            raise CourseError("packed needs an AlbertModel with its pooler: load one with AlbertModel.from_pretrained.")
        if getattr(model.config, "position_embedding_type", "absolute") != "absolute":
            raise CourseError("packed runs absolute positions only: use the engine hf for this model.")
        self.config, self.device, self.dtype = model.config, torch.device(device), dtype
        self.pooler = [frozen(weight).to(device, dtype) for weight in (model.pooler.weight, model.pooler.bias)]
        self.threads, self.floats = torch.get_num_threads(), dtype_name(dtype)
        self.run_alone: Run | None = None  # the same on one thread
        self.runtime, self.run = self._start(FusedAlbert(model))

    def _start(self, fused: FusedAlbert) -> tuple[str, Run]:
        """The fastest runtime for this device and float type."""
        if self.device.type == "cuda":
            return "CUDA graphs", runtimes.in_cuda_graphs(fused.to(self.device, self.dtype), self.device)
        native_bf16 = self.dtype == torch.bfloat16 == default_dtype("cpu") and find_spec("openvino")
        if self.device.type != "cpu" or not (self.dtype == torch.float32 or native_bf16):
            fused.to(self.device, self.dtype)
            return "PyTorch", lambda table: fused(table.to(self.device))
        graph = runtimes.export(fused, {"table": torch.zeros(4, 1, 2, dtype=torch.int32)}, free_axes=[1, 2])
        if native_bf16:
            run, self.floats = runtimes.in_openvino(graph, self.threads, "bf16")
            return "OpenVINO", self._on_tensors(run)
        if self.threads > 1:
            self.run_alone = self._on_tensors(runtimes.in_onnxruntime(graph, threads=1))
        return "ONNX Runtime", self._on_tensors(runtimes.in_onnxruntime(graph, self.threads))

    def _on_tensors(self, run: runtimes.Run) -> Run:
        return lambda table: torch.from_numpy(run(table.numpy())[0]).to(self.dtype)

    @torch.no_grad()
    def __call__(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> tuple[Tensor, Tensor]:
        batch = checked(self.config, input_ids, attention_mask, token_type_ids)
        hidden, slots = (self._row_by_row if self.device.type == "cpu" else self._all_at_once)(Tokens(batch))
        sequence = F.embedding(torch.from_numpy(slots).to(self.device, non_blocking=True), hidden)
        pooled = F.linear(sequence[:, 0], *self.pooler).tanh_()
        if not batch.attention_mask.all():
            padding = torch.from_numpy(batch.attention_mask == 0).to(self.device, non_blocking=True)
            sequence.masked_fill_(padding[..., None], 0)
        return sequence, pooled

    def plan(self, lengths: list[int], threads: int) -> tuple[list[list[int]], list[int]]:
        """Rows of texts for calls on that many threads, widest first, and their widths."""
        call = CALL_TOKENS * threads * (4 // self.dtype.itemsize)
        # In tokens: a wide row shares one read of the weights, but attention scores every pair of its tokens.
        rows = schedule(lengths, lambda row: call + sum(row) * (1 + sum(row) / (3 * self.config.hidden_size)))
        rows.sort(key=lambda row: -sum(lengths[text] for text in row))
        return rows, [sum(lengths[text] for text in row) for row in rows]

    def _row_by_row(self, tokens: Tokens) -> tuple[Tensor, np.ndarray]:
        """A CPU is at full speed with a hundred or so tokens, so each row is one call, exactly as wide as its texts.

        Threads that take a row each never wait for one another, which wins whenever the rows share out evenly.
        """
        lengths = tokens.lengths.tolist()
        rows, widths = self.plan(lengths, threads=1)
        side_by_side = self.run_alone is not None and busiest_share(widths, self.threads) < MOST_UNEVEN
        if not side_by_side:
            rows, widths = self.plan(lengths, self.threads)
        *starts, size = itertools.accumulate(widths, initial=0)
        table, slots = tokens.lay_out(rows, starts, size)
        parts = [part.contiguous() for part in torch.from_numpy(table)[:, None].split(widths, dim=2)]
        if not (side_by_side and self.run_alone):
            return torch.cat([self.run(part) for part in parts]), slots
        with ThreadPoolExecutor(self.threads) as pool:
            return torch.cat(list(pool.map(self.run_alone, parts))), slots

    def _all_at_once(self, tokens: Tokens) -> tuple[Tensor, np.ndarray]:
        """A GPU needs thousands of tokens, so rows are filled to one width and run together."""
        lengths = tokens.lengths.tolist()
        width = rounded_up(max(lengths), least_step=8)  # the attention kernel reads its mask 8 values at a time
        rows = fill_rows(lengths, width)
        table, slots = tokens.lay_out(rows, [width * row for row in range(len(rows))], width * rounded_up(len(rows)))
        return self.run(torch.from_numpy(table.reshape(4, -1, width))), slots
