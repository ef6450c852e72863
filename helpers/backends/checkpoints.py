"""Write a model again in the fp8 and AWQ file formats, by plain rounding."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from helpers.errors import CourseError
from helpers.machine import default_device, release_memory
from helpers.mini.rounding import pack_awq, round_to_fp8, round_to_groups
from helpers.mini.weights import shard_files
from helpers.paths import built_once

GROUP = 128
QUANTIZATION_CONFIGS = {
    "awq": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP, "zero_point": True},
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
}


def awq_tensors(weight: Tensor) -> dict[str, Tensor]:
    codes, scales, zeros = round_to_groups(weight, bits=4, group=GROUP)
    return {"qweight": pack_awq(codes.T), "qzeros": pack_awq(zeros.T), "scales": scales.T.half()}  # all [in, out]


def fp8_tensors(weight: Tensor) -> dict[str, Tensor]:
    values, scales = round_to_fp8(weight, GROUP)
    return {"weight": values, "weight_scale_inv": scales}


ROUNDERS: dict[str, Callable[[Tensor], dict[str, Tensor]]] = {"awq": awq_tensors, "fp8": fp8_tensors}


def fingerprint(folder: Path) -> str:
    """Changes whenever a file of the model does, so that nothing derived from it goes stale."""
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.glob("*.*"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def rounded_checkpoint(folder: Path, file_format: str) -> Path:
    return built_once(
        f"rounded/{fingerprint(folder)}-{file_format}", lambda target: write_rounded(folder, target, file_format)
    )


def write_rounded(source: Path, target: Path, file_format: str) -> None:
    device, shard_of = default_device(), {}
    for shard in shard_files(source):
        tensors = {}
        for name, weight in load_file(shard).items():
            if not name.endswith("_proj.weight"):
                tensors[name] = weight
                continue
            if any(side % GROUP for side in weight.shape):
                raise CourseError(
                    f"+{file_format} needs matrices whose sides are multiples of {GROUP}, and this model has one of "
                    f"{weight.shape[0]} x {weight.shape[1]}: try HuggingFaceTB/SmolLM2-1.7B-Instruct."
                )
            for suffix, part in ROUNDERS[file_format](weight.to(device)).items():
                tensors[name.removesuffix("weight") + suffix] = part.contiguous().cpu()
        save_file(tensors, target / shard.name, metadata={"format": "pt"})
        shard_of.update(dict.fromkeys(tensors, shard.name))
    if not any(name.endswith((".qweight", ".weight_scale_inv")) for name in shard_of):
        raise CourseError(
            f"+{file_format} rounds Llama-style layouts only: give it a checkpoint in that format instead."
        )
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".model", ".jinja", ".tiktoken"):
            shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config["quantization_config"] = QUANTIZATION_CONFIGS[file_format]
    (target / "config.json").write_text(json.dumps(config, indent=2))
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    release_memory()
