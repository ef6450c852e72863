"""Check what an engine computed against the reference. `docs/measuring.md` says what the check can and cannot see.

The reference reads the engine's own reply and scores each token of it. One early near-tie then costs one token, where
comparing two free-running replies would fail on everything after it.
"""

import itertools
import math
import random
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engines.adapters import LoadedEngine
from engines.models import Model
from engines.paths import DATA
from engines.protocol import Details, Job, Request, ScoringEngine
from helpers.measure.reference import Reference
from helpers.measure.timing import run_jobs
from helpers.measure.workloads import Workload


class Margins(NamedTuple):
    """Each margin is a multiple of the rounding error: how far rounding to `dtype` moves the reference's own logits."""

    dtype: torch.dtype
    logprob_error: float
    token_gap: float
    mean_token_gap: float


# By `Details.precision`. docs/measuring.md sets them beside what healthy engines were measured to need.
MARGINS = {
    "fp32": Margins(torch.float32, 1, 1, 1),
    "fp16": Margins(torch.float16, 3, 8, 0.3),
    "bf16": Margins(torch.bfloat16, 3, 8, 0.3),
    "int8": Margins(torch.bfloat16, 12, 30, 0.8),
    "fp8": Margins(torch.bfloat16, 30, 100, 6),
    "int4": Margins(torch.bfloat16, 100, 300, 60),
}
SAMPLING_MARGIN = 4.5  # standard deviations; a right sampler goes past it about once in 100,000 checks
WINDOW = 8  # errors are averaged over this many tokens, so that a long reply cannot dilute a fault at its start
CHECKED_REQUESTS = 32  # a whole batch, so that every lane of a kernel is seen
DESCRIBED_REQUESTS = 8
EVALUATION_TOKENS = 1024


@dataclass
class Evidence:
    replies: list[Job]  # from a timed round
    forced: list[Job] = field(default_factory=list)  # the same again and some probes, with their log-probabilities
    sampled: list[Job] = field(default_factory=list)  # more replies, for judging the distribution that they follow


def evaluation_tokens(model: Model) -> list[int]:
    text = (DATA / "text" / "evaluation.txt").read_text(encoding="utf-8")
    return model.tokenizer.encode(text)[: min(EVALUATION_TOKENS, model.context - 1)]


def gather_evidence(engine: LoadedEngine, workload: Workload, timed: list[Job]) -> Evidence:
    """Run the timed requests again under the same load, so that the same kernels compute what is checked."""
    chosen = sorted(random.Random(0).sample(range(len(timed)), min(len(timed), CHECKED_REQUESTS)))
    evidence = Evidence([timed[index] for index in chosen])
    text = evaluation_tokens(engine.model)
    # A probe's prompt stops in mid-sentence, where the next token depends most on the exact positions of the last few.
    probes = [text[start : start + 2 * WINDOW] for start in range(0, len(text) - 2 * WINDOW, 2 * WINDOW)]
    if engine.details.shows_logits:
        requests = [replace(job.request, forced=tuple(job.tokens)) for job in evidence.replies]
        if workload.capacity.requests == 1:  # a batch has enough variety of its own
            requests += [Request(probe[:WINDOW], WINDOW, forced=tuple(probe[WINDOW:])) for probe in probes[:4]]
        evidence.forced = run_jobs(engine, replace(workload, requests=requests, arrivals=None)).jobs
    if timed[0].request.temperature:
        like = replace(timed[0].request, max_new_tokens=WINDOW)
        requests = [replace(like, prompt=probe, seed=seed) for seed, probe in enumerate(probes[:24], start=1)]
        evidence.sampled = run_jobs(engine, replace(workload, requests=requests, arrivals=None)).jobs
    return evidence


def perplexity(engine: LoadedEngine) -> float:
    """On the course's evaluation text, which is forced through the engine's decode steps one token at a time."""
    first, *rest = evaluation_tokens(engine.model)
    if not engine.details.shows_logits:
        return math.exp(cast(ScoringEngine, engine.engine).loss([first, *rest]))
    job = engine.complete(Request([first], len(rest), forced=tuple(rest)))
    return torch.tensor([-noted[0][1] for noted in job.logprobs]).mean().exp().item()


def logit_gaps(logits: Tensor, tokens: Tensor) -> Tensor:
    """For logits [T, vocabulary] and tokens [T]: how far each token's logit is below the best at its position."""
    return logits.amax(dim=-1) - logits.gather(-1, tokens[:, None])[:, 0]


def nucleus_floor(logits: Tensor, request: Request) -> Tensor:
    """[T, 1]: the lowest logit that the request's top-p allows. Greedy decoding allows only the best."""
    if not request.temperature:
        return logits.amax(-1, keepdim=True)
    ranked = logits.sort(descending=True).values
    cumulative = (ranked / request.temperature).softmax(-1).cumsum(-1)
    return ranked.gather(-1, (cumulative[:, :-1] < request.top_p).sum(-1, keepdim=True))


def token_gaps(logits: Tensor, job: Job) -> Tensor:
    """[T]: how far each token of the reply lies below `nucleus_floor`."""
    chosen = logits.gather(-1, torch.tensor(job.tokens, device=logits.device)[:, None])
    return (nucleus_floor(logits, job.request) - chosen)[:, 0].clamp(min=0)


def sampling_deviation(reference: Reference, jobs: list[Job]) -> float:
    """By how many standard deviations the sampled tokens are likelier, or less likely, than a right sampler's."""
    excess, variance = 0.0, 1e-9
    for job in jobs:
        logprobs = reference.logprobs(job.request.prompt, job.tokens)
        allowed = logprobs >= nucleus_floor(logprobs, job.request)
        distribution = (logprobs / job.request.temperature).masked_fill(~allowed, -torch.inf).softmax(-1)
        mean = (distribution * logprobs).sum(-1, keepdim=True)
        excess += (logprobs[range(len(job.tokens)), job.tokens] - mean[:, 0]).sum().item()
        variance += (distribution * (logprobs - mean) ** 2).sum().item()
    return abs(excess) / math.sqrt(variance)


def describe(reference: Reference, evidence: Evidence) -> dict[str, Any]:
    """The token gaps of the first few replies. They are for information, and no verdict rests on them."""
    replies = evidence.replies[:DESCRIBED_REQUESTS]
    return _summary([token_gaps(reference.logprobs(job.request.prompt, job.tokens), job) for job in replies])


def judge(reference: Reference, evidence: Evidence, details: Details) -> dict[str, Any]:
    """The verdict, with each figure that it rests on. The reference must hold the engine's own weights."""
    margins = MARGINS[details.precision or details.dtype]
    gaps, relative_gaps, relative_errors, rounding_errors = [], [], [], []
    for timed, forced in itertools.zip_longest(evidence.replies, evidence.forced):  # a probe has no timed reply
        prompt = (timed or forced).request.prompt
        reply = timed.tokens if timed else list(forced.request.forced)
        expected = reference.logprobs(prompt, reply)
        rounding_error = reference.rounding_error(prompt, reply, expected, margins.dtype)
        rounding_errors.append(rounding_error)
        if timed:
            gaps.append(token_gaps(expected, timed))
            relative_gaps.append(gaps[-1] / rounding_error)
        if forced:
            relative_errors.append(_windows(_logprob_errors(forced, expected)) / _windows(rounding_error))

    # A few tokens say little about a mean, so it is taken as though there were at least 128.
    all_gaps = torch.cat(relative_gaps)
    figures = {"token_gap": all_gaps.max().item(), "mean_token_gap": all_gaps.sum().item() / max(len(all_gaps), 128)}
    if evidence.forced:
        figures["logprob_error"] = torch.cat(relative_errors).nan_to_num(nan=1e9, posinf=1e9).max().item()
    if evidence.sampled:
        figures["sampling_deviation"] = sampling_deviation(reference, evidence.replies + evidence.sampled)
    limits = margins._asdict() | {"sampling_deviation": SAMPLING_MARGIN}
    rule = max(figures, key=lambda name: figures[name] / limits[name])
    passed = all(figures[name] <= limits[name] for name in figures)
    verdict = {"passed": passed, "rule": rule, "margin": limits[rule]}
    return verdict | figures | {"rounding_error": torch.cat(rounding_errors).mean().item()} | _summary(gaps)


def _summary(gaps_by_reply: list[Tensor]) -> dict[str, Any]:
    gaps = torch.cat(gaps_by_reply)
    top1 = (gaps == 0).float().mean().item()
    return {"worst_gap": gaps.max().item(), "mean_gap": gaps.mean().item(), "top1": top1, "tokens": len(gaps)}


def _logprob_errors(job: Job, expected: Tensor) -> Tensor:
    """[T]: the root mean square of the differences from the reference, over the tokens that the engine noted."""
    if len(job.logprobs) != len(expected):  # it left the forced text
        return torch.full_like(expected[:, 0], torch.inf)
    noted = torch.tensor(job.logprobs, device=expected.device)  # [T, tokens, 2]
    return (noted[..., 1] - expected.gather(-1, noted[..., 0].long())).square().mean(-1).sqrt()


def _windows(values: Tensor) -> Tensor:
    return values.unfold(0, min(WINDOW, len(values)), 1).mean(-1)
