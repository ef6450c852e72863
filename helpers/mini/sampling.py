"""From logits to a token."""

import random

import torch
from torch import Tensor


def probabilities(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """The distribution to draw from: the likeliest tokens that together reach `top_p`, renormalised."""
    logits = logits.float()
    probs = ((logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-6)).softmax(-1)
    if top_p >= 1:
        return probs
    ranked, order = probs.sort(-1, descending=True)
    ranked[ranked.cumsum(-1) - ranked >= top_p] = 0
    return probs.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))


class Sampler:
    """One per request, with its own random numbers, so a reply does not depend on the rest of the batch."""

    def __init__(self, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0) -> None:
        self.temperature, self.top_p = temperature, top_p
        self.random = random.Random(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """One token for logits [vocabulary]."""
        if self.temperature == 0:
            return logits.argmax()
        cumulative = probabilities(logits, self.temperature, self.top_p).cumsum(-1)
        return torch.searchsorted(cumulative, cumulative[-1] * (1 - self.random.random()))


def choose(logits: Tensor, samplers: list[Sampler]) -> Tensor:
    """One token [B] for each row of logits [B, vocabulary]."""
    if all(sampler.temperature == 0 for sampler in samplers):
        return logits.argmax(-1)
    return torch.stack([sampler(row) for sampler, row in zip(samplers, logits, strict=True)])
