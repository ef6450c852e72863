"""The baseline: Hugging Face `generate`, in static batches."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig, GenerationConfig

from helpers.backends.protocol import MAX_BATCH, Capacity, Details, Job, Take
from helpers.backends.sizes import dtype_of
from helpers.backends.spec import Spec
from helpers.errors import CourseError, first_line
from helpers.machine import default_device, dtype_name
from helpers.mini.generate import pad_left
from helpers.mini.sampling import Sampler, choose
from helpers.models import trust_remote_code


def load_hf_model(folder: Path, device: str, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust_remote_code(), output_loading_info=True
        )
    except (ImportError, OSError, ValueError) as error:
        raise CourseError(f"transformers cannot load this model ({first_line(error)}): try another.") from error
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise CourseError(f"The checkpoint has no {min(report['missing_keys'])}: save a whole causal language model.")
    # A checkpoint's own defaults, such as a repetition penalty, would change what "greedy" means.
    model.generation_config = GenerationConfig()
    return model.to(device)


class HuggingFace:
    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        device = default_device()
        self.model = load_hf_model(folder, device, dtype_of(spec, device))
        self.details = Details(dtype_name(self.model.dtype))
        self.settings: dict[str, Any] = {}
        if "compile" in spec.options:
            compile_config = CompileConfig(mode="reduce-overhead" if device == "cuda" else "default")
            compile_config._compile_all_devices = True  # or `generate` compiles on CUDA only
            self.settings = {"cache_implementation": "static", "compile_config": compile_config}

    def run(self, take: Take) -> None:
        while jobs := take(MAX_BATCH):
            # Padded together, a long prompt and another's long reply could pass the context window.
            longest = max(len(job.request.prompt) for job in jobs) + max(job.request.max_new_tokens for job in jobs)
            fits = longest <= getattr(self.model.config, "max_position_embeddings", longest)
            for batch in [jobs] if fits else [[job] for job in jobs]:
                self._generate(batch)

    def _generate(self, jobs: list[Job]) -> None:
        requests = [job.request for job in jobs]
        tokens, padding = pad_left([request.prompt for request in requests], self.model.device)
        mask = torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]
        samplers = [Sampler(request.temperature, request.top_p, request.seed) for request in requests]

        def sample(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """`generate` has one temperature and one seed for a whole batch, so leave it a single choice per row."""
            return torch.zeros_like(scores).scatter_(1, choose(scores, samplers)[:, None], 1.0)

        def deliver(so_far: torch.Tensor, _: object) -> torch.Tensor:
            for job, token in zip(jobs, so_far[:, -1].tolist(), strict=True):
                job.add([token])
            return torch.tensor([job.done for job in jobs], device=so_far.device)

        self.model.generate(
            tokens,
            attention_mask=mask.long().to(tokens.device),
            max_new_tokens=max(request.max_new_tokens for request in requests),
            do_sample=False,
            logits_processor=[sample] if any(request.temperature for request in requests) else [],
            stopping_criteria=[deliver],
            **self.settings,
        )

    @torch.inference_mode()
    def loss(self, tokens: list[int]) -> float:
        batch = torch.tensor([tokens], device=self.model.device)
        return self.model(batch, labels=batch).loss.item()

    def close(self) -> None:
        self.model = None
        if self.settings:
            torch.compiler.reset()  # compiled graphs hold on to the weights
