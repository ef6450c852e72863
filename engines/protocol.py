"""What every engine offers. Engines deal in token ids; text is the caller's business."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from engines.mini.hooks import Chain
from engines.mini.sampling import Draw, LogitsHook, SamplingParams

MAX_BATCH = 256  # the most requests that any engine runs at once
DEFAULT_BATCH = 32
TOP_LOGPROBS = 20
Logprobs = list[tuple[int, float]]  # a token of the reply and then the likeliest ones, each with its log-probability


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    end_tokens: tuple[int, ...] = ()  # with none, the reply has exactly max_new_tokens, as a fair race needs
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0
    forced: tuple[int, ...] = ()  # for the check: the reply that the engine must write, while it notes its `logprobs`
    # Only an engine whose details say `shows_logits` follows the rest. They may be pickled, to reach its process.
    top_k: int = 0
    min_p: float = 0.0
    hooks: tuple[LogitsHook, ...] = ()
    top_logprobs: int | None = None  # if set, each token's `logprobs` are noted, with this many of the likeliest


@dataclass(eq=False)
class Job:
    """A request in flight. The engine adds tokens; anyone may set `done` to cancel it."""

    request: Request
    listener: Callable[[list[int]], object] | None = None
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each token reached the host, so the device had finished it
    logprobs: list[Logprobs] = field(default_factory=list)  # if the request wants them, one entry for each token
    cached_tokens: int | None = None  # how much of the prompt was in the prefix cache, if the engine says
    done: bool = False
    scored: dict[tuple[int, ...], Tensor] = field(default_factory=dict, repr=False)  # by the reply before the logits

    def add(self, tokens: list[int]) -> None:
        now, before = time.perf_counter(), len(self.tokens)
        for token in tokens:
            if self.done:
                break
            if self.scored:
                logits = self.scored[tuple(self.tokens)]
                self.logprobs.append(likeliest(logits, token, self.request.top_logprobs or 0))
            self.tokens.append(token)
            self.times.append(now)
            if token in self.request.end_tokens or len(self.tokens) == self.request.max_new_tokens:
                self.done = True
        self.scored.clear()
        if self.listener and len(self.tokens) > before:
            self.listener(self.tokens[before:])

    @cached_property
    def params(self) -> SamplingParams:
        """An engine that chooses its tokens with these follows `Request.forced`, in the very code that is timed."""
        request = self.request
        hooks = list(request.hooks)
        if request.forced:
            hooks.append(Forcing(len(request.prompt), request.forced, self.logprobs))
        elif request.top_logprobs is not None:
            hooks.insert(0, self._keep_logits)  # first, so that it sees the model's own logits
        hook = Chain(hooks) if hooks else None
        return SamplingParams(request.temperature, request.top_p, request.seed, hook, request.top_k, request.min_p)

    def _keep_logits(self, history: list[int], logits: Tensor) -> Tensor:
        """A logits hook. Which token is chosen, and which draft tokens are accepted, is known only in `add`."""
        if not self.done:
            self.scored[tuple(history[len(self.request.prompt) :])] = logits.clone()
        return logits

    def draw_after(self, reply: list[int]) -> Draw:
        history = self.request.prompt + reply
        return Draw(self.params, len(history), history)


def likeliest(logits: Tensor, token: int, count: int) -> Logprobs:
    logprobs = logits.log_softmax(-1)
    noted = [token, *logprobs.topk(min(count, len(logprobs))).indices.tolist()]
    return list(zip(noted, logprobs[noted].tolist(), strict=True))


@dataclass(frozen=True)
class Forcing:
    """A logits hook for teacher forcing. It notes what the engine computed, and then bans all but the forced token."""

    prompt_length: int
    forced: Sequence[int]
    logprobs: list[Logprobs]

    def __call__(self, history: list[int], logits: Tensor) -> Tensor:
        reply = history[self.prompt_length :]
        if len(reply) >= len(self.forced) or reply != list(self.forced[: len(reply)]):  # it follows a wrong draft token
            return logits
        token = self.forced[len(reply)]
        # If a drafter scored this position too, the target's scores come later and replace its own.
        self.logprobs[len(reply) :] = [likeliest(logits, token, TOP_LOGPROBS)]
        banned = torch.full_like(logits, -torch.inf)
        banned[token] = 0
        return banned


Take = Callable[[int], list[Job]]  # hands over at most that many waiting jobs, and never blocks


@dataclass(frozen=True)
class Capacity:
    """The load to prepare for, for engines that reserve their cache up front."""

    requests: int = 1
    length: int = 2048  # prompt plus reply
    cache_tokens: int | None = None  # a paged KV cache may be smaller than every request at its longest would need

    @property
    def tokens(self) -> int:
        """How many tokens the KV cache must hold."""
        return self.cache_tokens or self.requests * self.length

    @property
    def batch_slots(self) -> int:
        """How many requests may run at once. A batch slot costs little, so even a small load gets the usual number."""
        return max(self.requests, DEFAULT_BATCH)


@dataclass(frozen=True)
class Details:
    """What an engine reports of itself once loaded."""

    dtype: str
    versions: dict[str, str] = field(default_factory=dict)
    convert_s: float = 0.0
    note: str = ""
    shows_logits: bool = False  # whether it chooses tokens with `Job.params`; if not, the check sees its tokens alone
    precision: str = ""  # which of the check's margins it needs, if not those of `dtype`: see `agreement.MARGINS`
    rounded_folder: str = ""  # the quantized checkpoint that it runs, if it runs one
    int8_rows: bool = False  # whether it rounds the float matrices that remain as `mini.rounding.round_rows` does
    fp8_rows: bool = False  # whether all of those but the output head are rounded by `round_rows_to_fp8` instead
    step_ms: dict[str, float] = field(default_factory=dict)  # by tokens in the step, if it speculates
    parts: dict[str, str] = field(default_factory=dict)  # for each part of `mine`: "yours", "mini" or "not run"


class Engine(Protocol):
    details: Details

    def run(self, take: Take) -> None:
        """Serve jobs until none is running and `take` has none. An engine calls `take` whenever it has room."""

    def close(self) -> None:
        """Give back all memory and processes."""


class ScoringEngine(Engine, Protocol):
    """One that rounds its weights but shows no logits, and so needs a call of its own to give a perplexity."""

    def loss(self, tokens: list[int]) -> float:
        """The mean negative log-likelihood of a text."""


def take_from(waiting: list[Job]) -> Take:
    def take(room: int) -> list[Job]:
        taken, waiting[:room] = waiting[:room], []
        return taken

    return take


def static_batches(take: Take, context: int, most: int = DEFAULT_BATCH) -> Iterator[list[Job]]:
    """For engines that pad a batch to one length, and finish it before starting the next."""
    while jobs := take(most):
        # Padded together, a long prompt and another's long reply could pass the context window.
        longest = max(len(job.request.prompt) for job in jobs) + max(job.request.max_new_tokens for job in jobs)
        yield from [jobs] if longest <= context else ([job] for job in jobs)


async def serve_concurrently(reply: Callable[[Job], Coroutine[Any, Any, None]], take: Take, most: int) -> None:
    """For vendors' engines, which batch by themselves and answer each request in a coroutine."""
    running: set[asyncio.Task[None]] = set()
    while running := running | {asyncio.create_task(reply(job)) for job in take(most - len(running))}:
        finished, running = await asyncio.wait(running, timeout=0.002, return_when=asyncio.FIRST_COMPLETED)
        for task in finished:
            task.result()
