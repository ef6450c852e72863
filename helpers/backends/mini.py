"""The course's own engine."""

import time
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

from helpers.backends.checkpoints import checkpoint_as
from helpers.backends.protocol import MAX_BATCH, Capacity, Details, Job, Take
from helpers.backends.sizes import dtype_of
from helpers.backends.spec import Spec
from helpers.errors import CourseError
from helpers.machine import default_device, dtype_name
from helpers.mini.blocks import blocks_for
from helpers.mini.config import Config, UnsupportedModel
from helpers.mini.generate import all_logits
from helpers.mini.paged import EagerRunner
from helpers.mini.sampling import Sampler
from helpers.mini.scheduler import Scheduler, Sequence
from helpers.mini.weights import load_decoder
from helpers.models import load_config

# The most tokens in a step: enough to use the device's arithmetic, and few enough not to stall those who are decoding.
STEP_TOKENS = {"cuda": 4096, "mps": 512, "cpu": 512}


def kernels_run_on(device: str) -> bool:
    """Triton needs an Ampere card or later. Older ones, which also lack bf16, get plain PyTorch."""
    return device == "cuda" and torch.cuda.get_device_capability() >= (8, 0) and find_spec("triton") is not None


class Mini:
    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        device, started = default_device(), time.perf_counter()
        if "kernels" in spec.options and not kernels_run_on(device):
            raise CourseError("mini+kernels needs Triton and an NVIDIA GPU from 2020 or later: use plain mini.")
        try:
            config = Config.from_hf(load_config(folder))
            group = 64 if config.width % 128 or config.ffn % 128 else 128
            folder, note = checkpoint_as(folder, "awq" if spec.quantization == "int4" else None, group)
            convert_s = time.perf_counter() - started
            model = load_decoder(folder, device, dtype_of(spec, device), int8=spec.quantization is not None)
        except UnsupportedModel as error:
            raise CourseError(str(error)) from error
        blocks, self.step_tokens = capacity.requests * blocks_for(capacity.length), STEP_TOKENS[device]
        if kernels_run_on(device) and "eager" not in spec.options:
            from helpers.mini.graphed import GraphRunner

            self.runner: EagerRunner = GraphRunner(model, blocks, MAX_BATCH, graphs="kernels" not in spec.options)
        else:
            self.runner = EagerRunner(model, blocks, MAX_BATCH)
        self.details = Details(dtype_name(model.embedding.dtype), convert_s=convert_s, note=note)

    def run(self, take: Take) -> None:
        # A new scheduler remembers no prefixes, so a benchmark's repeated prompts are never free.
        scheduler, jobs = Scheduler(self.runner, self.step_tokens), dict[Sequence, Job]()
        while True:
            for job in take(MAX_BATCH - len(jobs)):
                request = job.request
                sampler = Sampler(request.temperature, request.top_p, request.seed)
                jobs[scheduler.add(Sequence(request.prompt, request.max_new_tokens, sampler))] = job
            if not jobs:
                return
            for sequence in scheduler.step():
                jobs[sequence].add(sequence.reply[-1:])
            for sequence in [sequence for sequence, job in jobs.items() if job.done]:
                sequence.stopped = True
                del jobs[sequence]

    def loss(self, tokens: list[int]) -> float:
        logits = all_logits(self.runner.model, tokens)[:-1].float()
        return F.cross_entropy(logits, torch.tensor(tokens[1:], device=logits.device)).item()

    def close(self) -> None:
        vars(self).pop("runner", None)
