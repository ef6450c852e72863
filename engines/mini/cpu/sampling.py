"""`mini.sampling.sample` in one compiled call, with no sort. Tests hold the two to the same tokens."""

import numpy as np
from numba import float32
from torch import Tensor

from engines.mini.cpu.attention import exp
from engines.mini.cpu.compiling import compiled, kernel
from engines.mini.sampling import NO_TOKEN, greedy, sample_draws

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")  # the rules that `sample_row` knows


@kernel
def _sum_from(weights: np.ndarray, least: float, counting: bool) -> float:
    """The sum of the weights that are at least `least`, or with `counting` their number."""
    total = float32(0)
    for at in range(len(weights)):
        term = float32(1) if counting else weights[at]
        total += term if weights[at] >= least else float32(0)
    return total


@kernel
def _cutoff(weights: np.ndarray, goal: float, counting: bool) -> float:
    """The largest `least` at which `_sum_from` reaches the goal, by bisection. Positive floats rank as their bits."""
    low = 0
    high = 127 << 23  # the bits of 1.0
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_from(weights, np.int32(middle).view(np.float32), counting) >= goal:
            low = middle
        else:
            high = middle - 1
    return float32(np.int32(low).view(np.float32))


@compiled
def sample_row(
    logits: np.ndarray, best: float, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> int:
    """`best` is the largest of the logits [vocabulary], so the likeliest token has a weight of 1."""
    weights = np.empty(len(logits), np.float32)
    for at in range(len(logits)):
        weights[at] = exp((logits[at] - best) / max(temperature, float32(1e-6)))
    least = _cutoff(weights, top_k, np.bool_(True)) if top_k else float32(0)
    total = _sum_from(weights, least, np.bool_(False))
    # Tokens under an equal share of what top-p drops cannot be in the nucleus. Usually few are left to search.
    least = max(least, min_p, float32((1 - top_p) * total / len(logits)), float32(2.0**-40))
    tokens = np.empty(len(logits), np.int32)
    count = 0
    for token in range(len(logits)):
        if weights[token] >= least:
            tokens[count] = token
            weights[count] = weights[token]
            count += 1
    weights = weights[:count]
    if top_p < 1:
        least = max(least, _cutoff(weights, top_p * total, np.bool_(False)))
    left = np.float64(uniform) * _sum_from(weights, least, np.bool_(False))
    chosen = 0
    for index in range(count):
        if weights[index] >= least and left >= 0:
            chosen = tokens[index]
            left -= weights[index]
    return chosen


def sample_compiled(logits: Tensor, settings: dict[str, np.ndarray]) -> list[int]:
    if settings.keys() != set(SETTINGS):
        return sample_draws(logits, settings)
    tokens = greedy(logits).tolist()
    for row, scores in enumerate(logits.numpy()):
        if settings["temperature"][row] and tokens[row] != NO_TOKEN:
            tokens[row] = sample_row(scores, scores[tokens[row]], *(settings[name][row] for name in SETTINGS))
    return tokens
