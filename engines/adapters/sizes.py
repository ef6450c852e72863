"""How many bytes an engine holds and reads, worked out from the checkpoint before anything is loaded."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from engines.adapters.registry import Spec
from engines.adapters.shapes import first_setting, head_size, kv_heads
from engines.errors import CourseError
from engines.machine import DTYPES, default_dtype
from engines.mini.weights import shard_files
from engines.models import draft_folder, load_config
from engines.process.ranks import is_rank
from engines.protocol import Capacity

# Each family of models has its own name for these two settings.
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_k")
# Tensors that a decode step skips, or reads one row of.
NOT_READ = re.compile(r"vision|visual|audio|multi_modal|wpe|embed_positions|embed_tokens_per_layer")
# GPT-2's masks, and the parts of a quantized matrix that `matrix_bits` accounts for.
NOT_COUNTED = (".attn.bias", ".qzeros", ".scales", ".g_idx")


def kv_bytes_per_token(config: Any, bytes_per_value: float) -> float:
    """One key and one value for every KV head of every layer."""
    return 2 * config.num_hidden_layers * kv_heads(config) * head_size(config) * bytes_per_value


def int4_group(config: Any) -> int:
    """How many weights share a scale when mini rounds a model to 4 bits. A group must divide every row."""
    return 64 if config.hidden_size % 128 or first_setting(config, "intermediate_size") % 128 else 128


def matrix_bits(quantization: str, group: int) -> float:
    """Bits per weight. A 4-bit group has a 16-bit scale, and a zero point of 4 bits in AWQ or 16 in mini."""
    return {"fp8": 8, "int8": 8, "awq": 4 + 20 / group, "int4": 4 + 32 / group}[quantization]


def dtype_of(spec: Spec, device: str) -> torch.dtype:
    if spec.float_type:
        return DTYPES[spec.float_type]
    compiled = device == "cpu" and (spec.name == "mini" or spec.quantization == "int8")  # those kernels use fp32
    if spec.kind.cpu_only or compiled:
        return torch.float32
    return default_dtype(device)


@dataclass(frozen=True)
class Sizes:
    weights: int
    read_per_step: int  # for one request; less than `weights` with an untied embedding table, or with experts
    kv_per_token: int
    experts: int = 0  # the part of `weights` that is in routed experts
    active_share: float = 1.0  # the share of those that one token uses

    @classmethod
    def of(cls, spec: Spec, folder: Path, device: str) -> "Sizes":
        whole = load_config(folder)
        config = whole.get_text_config()
        stored = getattr(whole, "quantization_config", None) or {}
        group = stored.get("group_size") or (int4_group(config) if spec.quantization == "int4" else 128)
        float_bytes = dtype_of(spec, device).itemsize
        repacked = (spec.name, device) == ("mini", "cpu")  # it keeps a 16-bit checkpoint's matrices in 16 bits
        weight_bytes = 2 if repacked and whole.dtype in (torch.bfloat16, torch.float16) else float_bytes
        matrix_bytes = matrix_bits(spec.quantization, group) / 8 if spec.quantization else weight_bytes
        rounds_head = spec.quantization in ("int8", "int4") or (spec.name, spec.quantization) == ("mini", "fp8")
        head_bytes = 1 if rounds_head else weight_bytes  # vendors leave it in floats
        devices = spec.ranks if spec.ranks and (device == "cuda" or is_rank()) else 1  # these sizes are for one of them

        counts = _count_parameters(folder, config)
        table = config.vocab_size * config.hidden_size
        dense = counts["matrices"] * matrix_bytes / devices + table * head_bytes + counts["others"] * float_bytes
        experts = counts["experts"] * matrix_bytes / devices
        head_is_table = getattr(whole, "tie_word_embeddings", False) and head_bytes > 1 and not repacked
        unread = (counts["unread"] + (0 if head_is_table else table)) * float_bytes
        active_share = first_setting(config, *EXPERTS_PER_TOKEN) / max(first_setting(config, *EXPERTS), 1) or 1.0

        weights = round(dense + experts + unread)
        kv_per_token = round(kv_bytes_per_token(config, float_bytes) / devices) if kv_heads(config) else 0
        if spec.drafter == "draft":
            draft = cls.of(replace(spec, options=spec.options - {"draft"}, ranks=0), draft_folder(folder), device)
            weights += draft.weights
            kv_per_token += draft.kv_per_token
        return cls(weights, round(dense + experts * active_share), kv_per_token, round(experts), active_share)

    def read_by(self, batch: float) -> float:
        """The bytes of weights that a step reads for that many requests, if each token picks its experts at random."""
        picked_share = 1 - (1 - self.active_share) ** batch
        return self.read_per_step + self.experts * (picked_share - self.active_share)

    def memory(self, capacity: Capacity) -> int:
        return self.weights + capacity.tokens * self.kv_per_token


def _count_parameters(folder: Path, config: Any) -> Counter[str]:
    """By how a step reads them. The embedding table and the output head are left out."""
    counts = Counter[str]()
    for name, shape in _shapes(folder).items():
        is_table = shape == [config.vocab_size, config.hidden_size] and not re.search(r"\.\d+\.", name)
        if is_table or name.endswith(NOT_COUNTED):
            continue
        if NOT_READ.search(name):
            part = "unread"
        elif ".experts." in name or (len(shape) == 3 and shape[0] == first_setting(config, *EXPERTS)):
            part = "experts"  # a tensor for each expert, or one that stacks them all
        elif name.endswith(("_proj.weight", ".qweight")):
            part = "matrices"
        else:
            part = "others"
        counts[part] += math.prod(shape) * (8 if name.endswith(".qweight") else 1)  # eight weights to an int32
    return counts


def _shapes(folder: Path) -> dict[str, list[int]]:
    shapes = {}
    for path in shard_files(folder):
        try:
            with safe_open(path, "pt") as shard:
                shapes.update({name: shard.get_slice(name).get_shape() for name in shard.keys()})  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise CourseError(f"The weights file {path} is missing or damaged: download the model again.") from error
    return shapes
