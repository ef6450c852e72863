"""The course's own engine."""

from pathlib import Path

import torch
import torch.nn.functional as F

from helpers.backends.protocol import MAX_BATCH, Capacity, Details, Take
from helpers.backends.sizes import dtype_of
from helpers.backends.spec import Spec
from helpers.errors import CourseError
from helpers.machine import default_device, dtype_name
from helpers.mini.config import UnsupportedModel
from helpers.mini.generate import all_logits, generate
from helpers.mini.sampling import Sampler
from helpers.mini.weights import load_decoder


class Mini:
    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        device = default_device()
        try:
            self.model = load_decoder(folder, device, dtype_of(spec, device))
        except UnsupportedModel as error:
            raise CourseError(str(error)) from error
        self.details = Details(dtype_name(self.model.embedding.dtype))

    def run(self, take: Take) -> None:
        while jobs := take(MAX_BATCH):
            requests = [job.request for job in jobs]
            samplers = [Sampler(request.temperature, request.top_p, request.seed) for request in requests]
            longest = max(request.max_new_tokens for request in requests)
            for tokens in generate(self.model, [request.prompt for request in requests], longest, samplers):
                for job, token in zip(jobs, tokens, strict=True):
                    job.add([token])
                if all(job.done for job in jobs):
                    break

    def loss(self, tokens: list[int]) -> float:
        logits = all_logits(self.model, tokens)[:-1].float()
        return F.cross_entropy(logits, torch.tensor(tokens[1:], device=logits.device)).item()

    def close(self) -> None:
        vars(self).pop("model", None)
