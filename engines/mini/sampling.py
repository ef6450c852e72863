"""Choose the next token from its logits. On the CPU and the GPU alike, `greedy` or `sample` does that.

To add a rule of your own, give `SamplingParams` an int or float field and use it in `sample`. That is all.
The compiled CPU step has a faster copy of `sample`, which it stops using when there is a field that the copy lacks.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engines.mini.errors import CourseError

# It is given the token ids so far, prompt included, and the next token's logits [vocabulary]. It returns new logits.
LogitsHook = Callable[[list[int], Tensor], Tensor]
Sampler = Callable[[Tensor, dict[str, np.ndarray]], list[int]]  # from logits and `batch_settings` to tokens
NO_TOKEN = -1  # chosen when the logits are not finite, because a GPU cannot raise an error in the middle of a step


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy decoding
    top_p: float = 1.0
    seed: int = 0
    logits_hook: LogitsHook | None = None
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0  # as a share of the likeliest token's probability

    def __post_init__(self) -> None:
        if not (0 <= self.temperature <= 2 and 0 < self.top_p <= 1):
            raise CourseError("Sampling needs a temperature from 0 to 2 and a top_p above 0 and up to 1.")
        if not (self.top_k >= 0 and 0 <= self.min_p <= 1):
            raise CourseError("Sampling needs a top_k of 0 (no limit) or more, and a min_p from 0 to 1.")


class Draw(NamedTuple):
    """One token that is about to be chosen. Each row of logits has one."""

    params: SamplingParams
    position: int  # where the token will stand in its sequence
    history: Sequence[int] = ()  # the tokens before it, which only a logits hook needs


def batch_settings(draws: list[Draw]) -> dict[str, np.ndarray]:
    """One array [B] for each numeric field of `SamplingParams`, and "uniform", a random number in [0, 1) a row."""
    names = [field.name for field in fields(SamplingParams) if field.type in (int, float) and field.name != "seed"]
    settings = {name: [getattr(draw.params, name) for draw in draws] for name in names}
    # The number depends only on the seed and the position, so neither batching nor speculation can change a reply.
    settings["uniform"] = [random.Random(f"{draw.params.seed} {draw.position}").random() for draw in draws]
    return {name: np.array(values, np.float32) for name, values in settings.items()}


def greedy(logits: Tensor) -> Tensor:
    """The likeliest token [B] of each row of logits [B, vocabulary]."""
    if logits.is_cpu:  # NumPy finds it several times faster than PyTorch does
        scores = logits.float().numpy()
        likeliest = scores.argmax(-1)  # if a row holds NaN, this points to it
        finite = np.isfinite(scores[np.arange(len(scores)), likeliest])
        return torch.from_numpy(np.where(finite, likeliest, NO_TOKEN))
    best, tokens = logits.max(-1)
    return torch.where(best.abs() < torch.inf, tokens, NO_TOKEN)


def sample(logits: Tensor, settings: dict[str, Tensor]) -> Tensor:
    """One token [B] from each row of logits [B, vocabulary], by that row's `batch_settings`.

    It never branches on a tensor's value, so that it can be captured in a CUDA graph.
    """
    temperature = settings["temperature"][:, None]  # [B, 1]
    probabilities = (logits.float() / temperature.clamp(min=1e-6)).softmax(-1)  # [B, vocabulary]
    keep = probabilities >= cutoff(probabilities, settings)
    sampled = pick(probabilities * keep, settings["uniform"])
    likeliest = greedy(logits)
    return torch.where((settings["temperature"] == 0) | (likeliest == NO_TOKEN), likeliest, sampled)


def cutoff(probabilities: Tensor, settings: dict[str, Tensor]) -> Tensor:
    """The smallest probability [B, 1] that is left after top-k, top-p and min-p, which apply in that order."""
    if probabilities.is_cpu:  # NumPy sorts values many times faster than PyTorch does
        ranked = torch.from_numpy(-np.sort(-probabilities.numpy()))
    else:
        ranked = probabilities.sort(descending=True).values
    vocabulary = ranked.shape[-1]
    cumulative = ranked.cumsum(-1)
    top_k = settings["top_k"][:, None]
    last_of_top_k = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1  # [B, 1]
    left_by_top_k = torch.where(top_k > 0, cumulative.gather(-1, last_of_top_k), 1.0)  # top-p is a share of this
    last_of_top_p = torch.searchsorted(cumulative, settings["top_p"][:, None] * left_by_top_k)
    smallest = ranked.gather(-1, last_of_top_p.minimum(last_of_top_k))
    return smallest.maximum(settings["min_p"][:, None] * ranked[:, :1])


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """Lay the weights [B, vocabulary] end to end, and return the token [B] that lies `uniform` of the way along."""
    # Integers add up exactly, so a rounding error can never select a token whose weight is zero.
    ends = (weights * 2.0**40).long().cumsum(-1)
    total = ends[:, -1:]
    point = (uniform[:, None] * total).long().minimum(total - 1)
    return torch.searchsorted(ends, point, right=True)[:, 0]


def sample_draws(logits: Tensor, settings: dict[str, np.ndarray]) -> list[int]:
    on_device = {name: torch.from_numpy(values).to(logits.device) for name, values in settings.items()}
    return sample(logits, on_device).tolist()


def choose(logits: Tensor, draws: list[Draw], sampler: Sampler = sample_draws) -> list[int]:
    """Apply each row's logits hook, and then choose its token. The logits are [B, vocabulary]."""
    if any(draw.params.logits_hook for draw in draws):
        logits = logits.to(torch.float32, copy=True)  # a hook may change its row in place
        for row, draw in enumerate(draws):
            if draw.params.logits_hook:
                logits[row] = draw.params.logits_hook(list(draw.history), logits[row])
    if not any(draw.params.temperature for draw in draws):
        return checked(greedy(logits).tolist())
    return checked(sampler(logits, batch_settings(draws)))


def checked(tokens: list[int]) -> list[int]:
    if NO_TOKEN in tokens:
        raise CourseError(
            "The logits are not finite, so no token can be chosen: if the model runs in fp16, which overflows at "
            "65,504, use bf16 or fp32; otherwise look for NaN in its weights, or a logits hook that bans every token."
        )
    return tokens
