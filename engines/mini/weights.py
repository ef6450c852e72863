"""Convert a Hugging Face checkpoint into a `Decoder` while loading it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from engines.mini.config import Config
from engines.mini.cpu.layers import CpuRMSNorm, cpu_linear, narrowest
from engines.mini.errors import UnsupportedModel
from engines.mini.gpu.packed import SPAN, Fp8Linear, PackedLinear
from engines.mini.model import Block, Decoder, HeadNorm, Linear, RMSNorm
from engines.mini.rounding import Quantized, from_awq, round_rows, round_rows_to_fp8, slabs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def shard_files(folder: Path) -> list[Path]:
    """The files that hold the weights: those that the index lists, or else the single one."""
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [single]
    shards = [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    if single.exists() and shards != [single]:
        raise UnsupportedModel(
            f"{folder} holds two sets of weights, {single.name} and the shards in {index.name}: move the old one away."
        )
    return shards


class Checkpoint:
    """Reads one tensor at a time, so loading needs little more memory than the model."""

    def __init__(
        self, folder: Path, device: str, dtype: torch.dtype = torch.float32, int8: bool = False, plain: bool = False
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.int8 = int8
        self.for_cpu = device == "cpu" and not plain
        self.tiled = self.for_cpu  # without it, floats keep `dtype`, and 8-bit weights get the simpler `Int8Linear`
        self.file_of: dict[str, Path] = {}
        for path in shard_files(folder):
            with safe_open(path, "pt") as shard:
                self.file_of.update(dict.fromkeys(shard.keys(), path))

    def stored(self, name: str) -> Tensor:
        if name not in self.file_of:
            raise UnsupportedModel(f"The checkpoint has no {name}: save a whole causal language model.")
        with safe_open(self.file_of[name], "pt") as shard:
            return shard.get_tensor(name).to(self.device, copy=True)

    def read(self, name: str) -> Tensor:
        return self.stored(name).to(self.dtype)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> nn.Module:
        if self.int8:
            codes, scales, zeros = map(torch.cat, zip(*(round_rows(slab) for (slab,) in slabs(weight)), strict=True))
            return self.quantized((codes, scales, zeros), 8, bias)
        if not self.for_cpu:
            return Linear(weight, bias)
        return cpu_linear(narrowest(weight) if self.tiled else weight, bias)

    def embedding_and_head(self, tied: bool) -> tuple[Tensor, Tensor]:
        """A tied model needs only one of the two. If the file holds two that differ, transformers uses both."""
        has_embedding = EMBEDDING in self.file_of
        has_head = HEAD in self.file_of
        if tied and not (has_embedding and has_head):
            shared = self.read(HEAD if has_head else EMBEDDING)
            return shared, shared
        embedding = self.read(EMBEDDING)
        head = self.read(HEAD)
        if tied and torch.equal(embedding, head):
            return embedding, embedding
        return embedding, head

    def head(self, weight: Tensor) -> nn.Module:
        return self.linear(weight)

    def share_of(self, config: Config) -> Config:
        """The part of the model that this reads: all of it."""
        return config

    def norm(self, name: str, eps: float) -> RMSNorm:
        return (CpuRMSNorm if self.for_cpu else RMSNorm)(self.read(f"{name}.weight"), eps)

    def qk_norm(self, config: Config, prefix: str) -> HeadNorm | None:
        """The norms that Qwen3 applies to its queries and keys, as one module. Other models have none."""
        if not config.qk_norm:
            return None
        q, k = (self.read(f"{prefix}.{name}_norm.weight") for name in "qk")
        return HeadNorm(torch.stack([q] * config.heads + [k] * config.kv_heads), config.norm_eps)

    def quantized(self, quantized: Quantized, bits: int, bias: Tensor | None) -> nn.Module:
        outputs, inputs = quantized[0].shape
        if inputs % SPAN or (bits == 4 and outputs % 16):
            raise UnsupportedModel(f"mini cannot quantize a matrix of {outputs} x {inputs}: run this model in floats.")
        if self.device != "cpu":
            return PackedLinear(quantized, bits, bias)
        if self.tiled or bits == 4:
            return cpu_linear(quantized, bias, bits)
        from engines.mini.cpu.int8 import Int8Linear  # only now, because importing it starts Numba

        codes, scales, _ = quantized
        return Int8Linear((codes.short() - 128).to(torch.int8), scales[:, 0], bias)

    def fused(self, config: Config, prefix: str, *names: str) -> nn.Module:
        """One linear layer for the projections that read the same input, such as "q", "k" and "v"."""
        projections = [f"{prefix}.{name}_proj" for name in names]
        biased = names[0] in config.biased
        if f"{projections[0]}.qweight" not in self.file_of:
            return self.linear(*fuse_projections(self, projections, biased))

        def joined(part: str) -> Tensor:  # AWQ stores its matrices transposed, so their outputs are the last dimension
            return torch.cat([self.stored(f"{projection}.{part}") for projection in projections], dim=-1)

        bias = joined("bias").to(self.dtype) if biased else None
        return self.quantized(from_awq(joined("qweight"), joined("scales"), joined("qzeros")), 4, bias)


class Fp8Checkpoint(Checkpoint):
    """Rounds the layers' matrices to fp8. The output head multiplies few tokens, so it gets int8, which is finer."""

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> nn.Module:
        outputs, inputs = weight.shape
        if inputs % 16 or outputs % 16:
            raise UnsupportedModel(f"mini cannot hold a matrix of {outputs} x {inputs} in fp8: use floats.")
        values, scales = map(torch.cat, zip(*(round_rows_to_fp8(slab) for (slab,) in slabs(weight)), strict=True))
        return Fp8Linear(values, scales, bias)

    def head(self, weight: Tensor) -> nn.Module:
        return super().linear(weight)


def fuse_projections(checkpoint: Checkpoint, projections: list[str], biased: bool) -> tuple[Tensor, Tensor | None]:
    """The weight [all their outputs, in] and the bias of one layer whose output is all of theirs, side by side."""
    weights = [checkpoint.read(f"{projection}.weight") for projection in projections]
    if not biased:
        return torch.cat(weights), None
    biases = [checkpoint.read(f"{projection}.bias") for projection in projections]
    return torch.cat(weights), torch.cat(biases)


def load_block(checkpoint: Checkpoint, config: Config, index: int) -> Block:
    """Read one layer, and fuse its seven projections into four."""
    layer = f"model.layers.{index}"
    return Block(
        config,
        index,
        attention_norm=checkpoint.norm(f"{layer}.input_layernorm", config.norm_eps),
        qkv=checkpoint.fused(config, f"{layer}.self_attn", "q", "k", "v"),
        qk_norm=checkpoint.qk_norm(config, f"{layer}.self_attn"),
        out=checkpoint.fused(config, f"{layer}.self_attn", "o"),
        ffn_norm=checkpoint.norm(f"{layer}.post_attention_layernorm", config.norm_eps),
        gate_up=checkpoint.fused(config, f"{layer}.mlp", "gate", "up"),
        down=checkpoint.fused(config, f"{layer}.mlp", "down"),
    )


def rope_frequencies(hf_config: Any) -> tuple[Tensor, float]:
    """Every kind of RoPE scaling comes down to other frequencies and a gain, which transformers works out."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    rotary = LlamaRotaryEmbedding(hf_config)
    return rotary.inv_freq.float(), float(rotary.attention_scaling)


def load_decoder(
    folder: Path,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    int8: bool = False,
    layers: int | None = None,
    plain: bool = False,
) -> Decoder:
    """`int8` rounds every float matrix to 8 bits: all of them, or only the output head of an AWQ checkpoint.

    `plain` keeps to PyTorch's ordinary operations on a CPU too, which an exporter or a compiler can follow.
    """
    return assemble(folder, Checkpoint(folder, device, dtype, int8, plain), layers)


def assemble(folder: Path, checkpoint: Checkpoint, layers: int | None = None) -> Decoder:
    from transformers import AutoConfig

    hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = checkpoint.share_of(Config.from_hf(hf_config))
    embedding, head_weight = checkpoint.embedding_and_head(hf_config.tie_word_embeddings)
    head = checkpoint.head(head_weight)
    del head_weight  # a quantized head no longer needs it
    blocks = [load_block(checkpoint, config, index) for index in range(config.layers)[:layers]]
    norm = checkpoint.norm("model.norm", config.norm_eps)
    frequencies, rope_gain = rope_frequencies(hf_config)
    return Decoder(config, embedding, blocks, norm, head, frequencies.to(checkpoint.device), rope_gain)
