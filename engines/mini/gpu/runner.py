"""Run a scheduler's steps on an NVIDIA GPU: Triton kernels, captured in CUDA graphs, with sampling on the device."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.mini.blocks import BLOCK, blocks_for
from engines.mini.gpu.attention import AttentionMetadata, attend, tile_queries
from engines.mini.gpu.inputs import GRAPH_SIZES, ON_DEVICE, InputBuffer, StepShape, step_inputs
from engines.mini.gpu.residual import ResidualStream
from engines.mini.gpu.skinny import link_for_prefetch
from engines.mini.model import Decoder
from engines.mini.paged import EagerRunner
from engines.mini.sampling import SamplingParams, checked, choose, greedy, sample
from engines.mini.sequence import Chunk, Sequence


class StepOutputs(NamedTuple):
    """Each has one row for each draw, and then padding."""

    hidden_states: Tensor
    logits: Tensor
    tokens: Tensor


class PendingTokens:
    """Tokens on their way to the host. Waiting for them does not wait for any step that was launched later."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens.to("cpu", non_blocking=True)
        self.copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait(self) -> list[int]:
        if self.copied:
            self.copied.synchronize()
        return checked(self.tokens.tolist())


class GraphRunner(EagerRunner):
    def __init__(self, model: Decoder, blocks: int, max_num_seqs: int = 32, graphs: bool = True) -> None:
        config = model.config
        self.device = model.embedding.device
        self.use_graphs = graphs
        self.prefill_tile = tile_queries(config, False, model.embedding.itemsize) * config.kv_heads // config.heads
        link_for_prefetch(model)
        super().__init__(model, blocks, max_num_seqs)

    def allocate(self, blocks: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # a step in flight may still be using the old graphs
        self.graphs: dict[StepShape, tuple[torch.cuda.CUDAGraph, InputBuffer, StepOutputs]] = {}
        self.memory_pool = torch.cuda.graph_pool_handle() if self.use_graphs else None
        # cuBLAS keeps one workspace for each stream. With a stream of its own, that lies in this runner's memory pool.
        # On the shared stream it could lie in a closed engine's pool, and `torch.compile` would then free it.
        self.capture_stream = torch.cuda.Stream() if self.use_graphs else None
        super().allocate(blocks + 1)  # padding tokens write to one spare block, through one spare batch slot
        self.blocks = blocks
        width = min(blocks, blocks_for(self.model.config.context))
        self.block_tables = torch.full((self.max_num_seqs + 1, width), blocks, dtype=torch.int32, device=self.device)
        self.newest_tokens = torch.zeros(self.max_num_seqs + 1, dtype=torch.int32, device=self.device)
        self.uploaded: dict[int, list[int]] = {}  # the block table that the device holds for each batch slot
        cos, signed_sin = self.model.rope(torch.arange(width * BLOCK, device=self.device))
        self.rope = cos[:, 0], signed_sin[:, 0]

    def warm_up(self) -> None:
        """Run a made-up step of each size, so that no request has to wait while a kernel compiles."""
        longest = self.block_tables.shape[1] * BLOCK

        def chunk(count: int, temperature: float = 0.0) -> Chunk:
            sequence = Sequence([0] * count, 1, SamplingParams(temperature), batch_slot=self.max_num_seqs)
            return Chunk(sequence, 0, count)

        for size in (*GRAPH_SIZES, 2 * GRAPH_SIZES[-1]):
            count = min(size, longest)
            self.run([chunk(count)] * min(size // count, self.max_num_seqs))  # a prefill
            if size <= self.max_num_seqs:  # and decode steps, whose kernels are those of one-token prompts
                self.run([chunk(1)] * size)
                self.run([chunk(1, temperature=1.0)] * size)

    def forward(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        """What `Block.forward` does, layer by layer, with the small operations fused into the large ones."""
        config = self.model.config
        blocks: Any = self.model.blocks
        stream = ResidualStream(x)
        for block, keys, values, window in zip(blocks, self.cache[0], self.cache[1], config.windows, strict=True):
            qkv = stream.project(block.attention_norm, block.qkv)
            attended = attend(qkv, keys, values, self.rope, block.qk_norm, metadata, config, window)
            stream.add(block.out, attended)
            hidden = stream.project_gated(block.ffn_norm, block.gate_up)
            stream.add(block.down, hidden)
        return stream.total()

    def run_on_device(self, shape: StepShape, inputs: dict[str, Tensor]) -> StepOutputs:
        """A whole step, from `step_inputs` to tokens. It never waits for the device, so a graph can capture it."""
        newest = self.newest_tokens.index_select(0, inputs["batch_slots"])
        token_ids = torch.where(inputs["token_ids"] == ON_DEVICE, newest, inputs["token_ids"])
        metadata = AttentionMetadata(
            positions=inputs["cache_positions"],
            batch_slots=inputs["batch_slots"],
            tiles=inputs["tiles"].view(-1, 2),
            block_tables=self.block_tables,
            decode_only=shape.decode_only,
            tree_masks=inputs["tree_masks"] if shape.has_branches else None,
            long_context=shape.long_context,
        )
        hidden = self.forward(F.embedding(token_ids, self.model.embedding), metadata)
        hidden = hidden.index_select(0, inputs["draw_rows"])
        head: Any = self.model.head
        logits = ResidualStream(hidden).project(self.model.norm, head, split=False)[0]
        tokens = (sample(logits, inputs) if shape.sampling else greedy(logits)).int()
        self.newest_tokens[inputs["draw_batch_slots"]] = tokens.clamp(min=0)  # NO_TOKEN has no embedding
        return StepOutputs(hidden, logits, tokens)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[int]:
        draws = [draw for chunk in chunks for draw in chunk.draws()]
        if any(draw.params.logits_hook for draw in draws):  # the same graph runs, but the host chooses the tokens
            return choose(self._start(chunks).logits[: len(draws)], draws)
        return self.launch(chunks).wait()

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> PendingTokens:
        """Queue a step on the device, and return without waiting for it."""
        return PendingTokens(self._start(chunks).tokens[: sum(len(chunk.draws()) for chunk in chunks)])

    def _start(self, chunks: list[Chunk]) -> StepOutputs:
        for chunk in chunks:
            self._upload_block_table(chunk.sequence)
        shape, inputs = step_inputs(chunks, self.max_num_seqs, self.prefill_tile)
        if shape in self.graphs:
            graph, buffer, outputs = self.graphs[shape]
            buffer.fill(inputs)
            graph.replay()
        else:
            buffer = InputBuffer(inputs, self.device)
            outputs = self.run_on_device(shape, buffer.tensors)  # this also compiles the kernels, as a capture cannot
            if self.use_graphs and shape.tokens in GRAPH_SIZES:
                graph = torch.cuda.CUDAGraph()  # a capture records the launches, and does not run them again
                with torch.cuda.graph(graph, self.memory_pool, self.capture_stream, capture_error_mode="thread_local"):
                    self.graphs[shape] = graph, buffer, self.run_on_device(shape, buffer.tensors)
        self.hidden_states = outputs.hidden_states
        return outputs

    def _upload_block_table(self, sequence: Sequence) -> None:
        if self.uploaded.get(sequence.batch_slot) != sequence.block_table:
            self.uploaded[sequence.batch_slot] = list(sequence.block_table)
            staged = torch.tensor(sequence.block_table, dtype=torch.int32, pin_memory=self.device.type == "cuda")
            self.block_tables[sequence.batch_slot, : len(staged)].copy_(staged, non_blocking=True)
