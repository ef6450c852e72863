"""The course's own engine."""

import os
import time
from functools import partial
from pathlib import Path

import torch

from engines.adapters.registry import Spec
from engines.adapters.sizes import dtype_of, int4_group
from engines.checkpoints import checkpoint_as
from engines.errors import CourseError
from engines.machine import default_device, dtype_name
from engines.mini.blocks import blocks_for
from engines.mini.config import Config
from engines.mini.cpu import NATIVE_BF16
from engines.mini.gpu.support import why_no_kernels
from engines.mini.llm import make_runner, make_scheduler
from engines.mini.model import Decoder
from engines.mini.paged import EagerRunner
from engines.mini.scheduler import Scheduler
from engines.mini.sequence import Sequence
from engines.mini.sharding import load_shard
from engines.mini.speculation.drafters import DraftModel, Lookup, ReDrafter
from engines.mini.speculation.head import load_head
from engines.mini.speculation.loop import Drafter
from engines.mini.speculation.policy import SpeculationPolicy
from engines.mini.weights import Fp8Checkpoint, assemble, load_decoder
from engines.models import draft_folder, load_config
from engines.paths import DATA
from engines.process.ranks import Team
from engines.protocol import Capacity, Details, Job, Take

SHIPPED_HEAD = DATA / "draft_head.safetensors"


def precision_of(model: Decoder) -> str:
    """A CPU's quantized matmuls round their inputs: to bf16, or to 16-bit integers, which are about as fine as fp16."""
    layers = {type(module).__name__ for module in model.modules()}  # by name, since importing them would start Numba
    if "Int8Linear" in layers and NATIVE_BF16:
        return "bf16"
    rounds_inputs = getattr(model.head, "rounds_inputs", False)
    return "fp16" if rounds_inputs and model.embedding.dtype == torch.float32 else ""


def warm_up(runner: EagerRunner) -> EagerRunner:
    if runner.cache.is_cuda and hasattr(runner, "warm_up"):
        runner.warm_up()
    return runner


class Mini:
    scheduler: Scheduler | None = None  # it holds the prefix cache, so it lasts from one `run` to the next

    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        device, hf_config = default_device(), load_config(folder)
        head_dim = Config.from_hf(hf_config).head_dim
        if "kernels" in spec.options and (reason := why_no_kernels(head_dim)):
            raise CourseError(f"mini+kernels cannot run here, because {reason}: use plain mini.")
        self.team = Team(spec.ranks, device) if spec.ranks else None
        started = time.perf_counter()
        int4 = spec.quantization == "int4"
        stored, note = checkpoint_as(folder, "awq" if int4 else None, int4_group(hf_config))
        convert_s = time.perf_counter() - started

        model = self.load(spec, stored)
        eager = "eager" in spec.options or bool(spec.ranks)
        self.make_runner = partial(
            make_runner, eager=eager, graphs="kernels" not in spec.options, max_num_seqs=capacity.batch_slots
        )
        self.runner = self.make_runner(model, blocks_for(capacity.length) * capacity.tokens // capacity.length)
        if self.team:
            self.team.lead_or_follow(self.runner, "allocate", "clear", "run", "move")
            self.runner.allocate(self.runner.blocks)  # only rank 0 knows the load
        warm_up(self.runner)
        self.speculation: tuple[Drafter, SpeculationPolicy] | None = None
        if spec.drafter:
            policy = SpeculationPolicy.measured(self.runner)
            self.speculation = self._drafter(spec, folder, self.runner), policy
        self.details = Details(
            dtype_name(model.embedding.dtype),
            convert_s=convert_s,
            note=note,
            shows_logits=True,
            precision="fp8" if spec.quantization == "fp8" else precision_of(model),
            rounded_folder=str(stored) if int4 else "",
            int8_rows=spec.quantization is not None,
            fp8_rows=spec.quantization == "fp8",
            step_ms=policy.costs.milliseconds if spec.drafter else {},
        )

    def load(self, spec: Spec, folder: Path) -> Decoder:
        device = default_device()
        if self.team:
            return load_shard(folder, self.team.rank, spec.ranks, device, dtype_of(spec, device))
        if spec.quantization == "fp8":
            return assemble(folder, Fp8Checkpoint(folder, device, torch.bfloat16, int8=True))
        return load_decoder(folder, device, dtype_of(spec, device), int8=spec.quantization is not None)

    def _drafter(self, spec: Spec, folder: Path, target: EagerRunner) -> Drafter:
        like = target.model.embedding
        if spec.drafter == "draft":
            draft = load_decoder(draft_folder(folder), like.device.type, like.dtype, int8=spec.quantization is not None)
            return DraftModel(warm_up(self.make_runner(draft, target.blocks)), target)
        if spec.drafter == "redrafter":
            return ReDrafter(load_head(Path(os.environ.get("TPS_HEAD") or SHIPPED_HEAD), folder).to(like.device))
        return Lookup()

    def run(self, take: Take) -> None:
        scheduler = self.scheduler or make_scheduler(self.runner, self.speculation)
        self.scheduler = None  # a step that fails may leave blocks in the prefix cache that were never computed
        jobs: dict[Sequence, Job] = {}
        while True:
            for job in take(self.runner.max_num_seqs - len(jobs)):
                jobs[scheduler.add(Sequence(job.request.prompt, job.request.max_new_tokens, job.params))] = job
            if not jobs:
                self.scheduler = scheduler
                return
            for sequence in scheduler.step():
                job = jobs[sequence]
                job.cached_tokens = sequence.num_cached
                job.add(sequence.reply[len(job.tokens) :])
            for sequence in [sequence for sequence, job in jobs.items() if job.done]:
                sequence.stopped = True
                del jobs[sequence]

    def reset_prefix_cache(self) -> None:
        self.scheduler = None

    def close(self) -> None:
        for name in ("runner", "speculation", "scheduler"):
            vars(self).pop(name, None)
        if self.team:
            self.team.close()
