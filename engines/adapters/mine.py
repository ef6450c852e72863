"""The learner's engine. It is mini's plain PyTorch path, with as many of mini's tricks as its stages have reached."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from engines.adapters.mini import Mini, precision_of
from engines.adapters.registry import Spec
from engines.adapters.sizes import dtype_of
from engines.machine import default_device, dtype_name
from engines.mine import files
from engines.mine.install import install, replace_everywhere
from engines.mine.parts import BATCHING, FUSED_KERNELS, FUSED_WEIGHTS, PARTS, STAGE_OF, last_stage
from engines.mini.config import Config
from engines.mini.generate import generate
from engines.mini.gpu.packed import PackedLinear
from engines.mini.gpu.support import why_no_kernels
from engines.mini.model import Decoder, RMSNorm, rms_norm, swiglu
from engines.mini.sampling import choose
from engines.mini.weights import Checkpoint, assemble
from engines.models import load_config
from engines.protocol import Capacity, Details, Job, Take, static_batches


class WrittenOutRMSNorm(RMSNorm):
    """mini's own norm modules have shortcuts that would bypass the learner's function."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class SideBySide(nn.Module):
    """Projections that are not fused yet: each has its own matmul, and their outputs are then joined."""

    def __init__(self, linears: list[nn.Module]) -> None:
        super().__init__()
        self.linears = nn.ModuleList(linears)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in self.linears], dim=-1)


class StagedCheckpoint(Checkpoint):
    """Before the stage of fused weights, the matrices stay apart and in the checkpoint's own layout."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        device = default_device()
        self.fuses = last_stage(spec.options) >= FUSED_WEIGHTS
        super().__init__(folder, device, dtype_of(spec, device), int8="int8" in spec.options, plain=not self.fuses)
        self.tiled = False

    def norm(self, name: str, eps: float) -> RMSNorm:
        return WrittenOutRMSNorm(self.read(f"{name}.weight"), eps)

    def fused(self, config: Config, prefix: str, *names: str) -> nn.Module:
        if self.fuses or len(names) == 1:
            return super().fused(config, prefix, *names)
        return SideBySide([self.fused(config, prefix, name) for name in names])


def use_triton_kernels() -> None:
    from engines.mini.gpu.elementwise import fused_rms_norm, fused_swiglu
    from engines.mini.gpu.matmul import matmul

    def norm_of_rows(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return fused_rms_norm(x.flatten(0, -2).contiguous(), weight, eps).view(x.shape)

    def swiglu_of_rows(gate_up: Tensor) -> Tensor:
        return fused_swiglu(gate_up.flatten(0, -2).contiguous()).unflatten(0, gate_up.shape[:-1])

    def packed_matmul(linear: PackedLinear, x: Tensor) -> Tensor:
        return matmul(x.flatten(0, -2).contiguous(), linear, split=False)[0].unflatten(0, x.shape[:-1])

    PackedLinear.forward = packed_matmul  # type: ignore[assignment]  # a GPU's 8-bit layers are always mini's
    replace_everywhere(rms_norm, norm_of_rows)
    replace_everywhere(swiglu, swiglu_of_rows)


def install_stages(spec: Spec, head_dim: int) -> dict[str, str]:
    """Install every part that has passed its check. Return, by name, whose version of each part runs."""
    stage = last_stage(spec.options)
    runs_triton = "interpret" in spec.options or (default_device() == "cuda" and not why_no_kernels(head_dim))
    runs_here = {None: True, "cpu": default_device() == "cpu", "cuda": runs_triton}
    authors = {}
    for name, part in PARTS.items():
        source = files.read(name)
        if STAGE_OF[name] > stage:
            continue
        if not runs_here[part.device] or stage > part.last_stage:
            authors[name] = "not run"
        elif source is not None and files.has_passed(name, source):
            install(part, source)
            authors[name] = "yours"
        else:
            authors[name] = "mini"
    if runs_triton and stage >= FUSED_KERNELS:
        use_triton_kernels()
    return authors


class Mine(Mini):
    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        authors = install_stages(spec, Config.from_hf(load_config(folder)).head_dim)
        self.has_scheduler = last_stage(spec.options) >= BATCHING
        if self.has_scheduler:
            super().__init__(spec, folder, capacity)
        else:
            self.model = self.load(spec, folder)
            self.batch_slots = capacity.batch_slots
            dtype = dtype_name(self.model.embedding.dtype)
            precision = precision_of(self.model)
            self.details = Details(dtype, shows_logits=True, precision=precision, int8_rows="int8" in spec.options)
        self.details = replace(self.details, parts=authors)

    def load(self, spec: Spec, folder: Path) -> Decoder:
        return assemble(folder, StagedCheckpoint(folder, spec))

    def run(self, take: Take) -> None:
        if self.has_scheduler:
            return super().run(take)
        for jobs in static_batches(take, self.model.config.context, self.batch_slots):
            self._run_static_batch(jobs)

    @torch.inference_mode()
    def _run_static_batch(self, jobs: list[Job]) -> None:
        prompts = [job.request.prompt for job in jobs]
        longest = max(job.request.max_new_tokens for job in jobs)
        for tokens in generate(self.model, prompts, longest, partial(_choose_for, jobs)):
            for job, token in zip(jobs, tokens, strict=True):
                job.add([int(token)])
            if all(job.done for job in jobs):
                break


def _choose_for(jobs: list[Job], logits: Tensor) -> list[int]:
    return choose(logits, [job.draw_after(job.tokens) for job in jobs])
