"""The fixed jobs that engines are raced on."""

import itertools
import numbers
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

from engines.errors import CourseError
from engines.mini.sequence import check_lengths
from engines.mini.text import encode_prompt
from engines.models import Model
from engines.paths import DATA
from engines.protocol import DEFAULT_BATCH, MAX_BATCH, Capacity, Request
from helpers.measure.prompt_files import read_prompts

SEASONS = {"spring": "春天", "summer": "夏天", "autumn": "秋天", "winter": "冬天"}
ESSAY_PROMPTS = [f"写一篇关于{season}的作文。" for season in SEASONS.values()] + [
    f"Write an essay about {season}." for season in SEASONS
]
CONTINUE = "Continue this text at length.\n\n"
CORRECT = "Copy this text exactly, correcting any spelling mistakes.\n\n"
# (requests, prompt tokens, reply tokens) at full size, then at the lessons' size
SIZES = {
    "chat": ((1, 128, 256), (1, 64, 32)),
    "sampled": ((1, 128, 256), (1, 64, 32)),
    "batch": ((32, 128, 256), (8, 64, 16)),
    "long": ((1, 4096, 128), (1, 512, 16)),
    "mixed": ((24, 160, 128), (12, 96, 48)),  # the longest of each
    "essays": ((8, 0, 256), (2, 0, 24)),
    "edit": ((4, 192, 128), (1, 128, 64)),
}
# (texts, shortest, longest) in tokens, evenly spaced, at the same two sizes
ENCODER_SIZES = {
    "albert-short": ((2, 4, 4), (2, 4, 4)),
    "albert-1x40": ((1, 40, 40), (1, 40, 40)),
    "albert-1x128": ((1, 128, 128), (1, 128, 128)),
    "albert-8x128": ((8, 128, 128), (2, 128, 128)),
    "albert-ragged": ((16, 5, 128), (8, 5, 64)),
    "albert-ragged-256": ((256, 5, 128), (32, 5, 64)),
}
SHAPE = re.compile("x".join(["([1-9][0-9]{0,8})"] * 3))  # requests x tokens in x tokens out, all sent at once
SHORTEST_PROMPT = 32  # a shorter one would be little but its chat template
TEMPERATURE, TOP_P = 0.8, 0.95  # of `sampled`, which is `chat` in every other way
MIXED_GAP_S = 0.01  # mean time between arrivals


@dataclass(frozen=True)
class UserPrompts:
    """A file of prompts as a workload."""

    path: Path | str
    max_new_tokens: int = 128  # for the rows that have no max_tokens of their own
    concurrency: int | None = None  # users at once; by default one for each prompt, up to DEFAULT_BATCH

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise CourseError("UserPrompts reads a file: save the prompts in one, and give its path.")
        if not is_count(self.max_new_tokens):
            raise CourseError(f"A max_new_tokens of {self.max_new_tokens!r} is not a whole number above 0: give one.")
        if self.concurrency is not None and not (is_count(self.concurrency) and self.concurrency <= MAX_BATCH):
            raise CourseError(
                f"A concurrency of {self.concurrency!r} cannot be raced: give a whole number from 1 to {MAX_BATCH}."
            )


def is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


@dataclass(frozen=True)
class Workload:
    name: str
    size: str  # "full", "quick" or "custom"
    requests: list[Request]
    concurrency: int
    arrivals: list[float] | None = None  # seconds after the start; without them a request starts when there is room

    @property
    def capacity(self) -> Capacity:
        longest = max(len(request.prompt) + request.max_new_tokens for request in self.requests)
        return Capacity(min(self.concurrency, len(self.requests), MAX_BATCH), longest)


def passages() -> list[str]:
    return (DATA / "text" / "passages.txt").read_text(encoding="utf-8").strip().split("\n\n")


def prompt_of_length(model: Model, length: int, first_passage: int = 0, instruction: str = CONTINUE) -> list[int]:
    """A chat prompt of exactly `length` tokens, cut from the passages, which repeat if need be."""
    tokenizer, marker = model.tokenizer, "\ue000"
    wrapped = instruction + marker
    if tokenizer.chat_template:
        message = [{"role": "user", "content": wrapped}]
        wrapped = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    head, tail = (tokenizer.encode(part, add_special_tokens=False) for part in wrapped.split(marker))
    head = head[: max(length - len(tail) - 8, 0)]  # a wordy template must leave room for some text
    texts = passages()
    lap, start = divmod(first_passage, len(texts))
    prose = tokenizer.encode("\n\n".join(texts[start:] + texts[:start]), add_special_tokens=False)
    body = itertools.islice(itertools.cycle(prose), 17 * lap, None)  # so that no two prompts are the same
    return head + list(itertools.islice(body, length - len(head) - len(tail))) + tail


def make_workload(wanted: str | UserPrompts, model: Model, quick: bool) -> Workload:
    if isinstance(wanted, UserPrompts):
        return _from_file(wanted, model)
    workload = _named(wanted.strip(), model, quick)
    for request in workload.requests:
        model.checked(request)
    return workload


def check_name(name: str) -> None:
    shape = SHAPE.fullmatch(name.strip())
    if not shape and name.strip() not in SIZES:
        raise CourseError(
            f"There is no workload '{name}': choose from {', '.join(SIZES | ENCODER_SIZES)}, "
            "or give requests x tokens in x tokens out, as in 8x300x200."
        )
    if shape and (int(shape[1]) > MAX_BATCH or int(shape[2]) < SHORTEST_PROMPT):
        raise CourseError(
            f"The workload {shape[0]} cannot be raced: give at most {MAX_BATCH} requests, "
            f"and at least {SHORTEST_PROMPT} tokens in."
        )


def _named(name: str, model: Model, quick: bool) -> Workload:
    check_name(name)
    if shape := SHAPE.fullmatch(name):
        count, prompt_tokens, reply_tokens = map(int, shape.groups())
        check_lengths(prompt_tokens, reply_tokens, model.context)
        prompts = [prompt_of_length(model, prompt_tokens, index) for index in range(count)]
        return Workload(name, "full", [Request(prompt, reply_tokens) for prompt in prompts], count)
    count, prompt_tokens, reply_tokens = SIZES[name][quick]
    size = "quick" if quick else "full"
    if name == "essays":
        texts = ESSAY_PROMPTS[:: len(ESSAY_PROMPTS) // count]
        return Workload(name, size, [Request(encode_prompt(model.tokenizer, text), reply_tokens) for text in texts], 1)
    if name == "mixed":
        draw = random.Random(0)
        requests = []
        for index in range(count):
            prompt = prompt_of_length(model, draw.randint(48, prompt_tokens), index)
            # Most replies are short and a few are long, as in real traffic.
            requests.append(Request(prompt, round(4 * (reply_tokens / 4) ** draw.random())))
        gaps = [draw.expovariate(1 / MIXED_GAP_S) for _ in range(count - 1)]
        return Workload(name, size, requests, count, [0.0, *itertools.accumulate(gaps)])
    instruction = CORRECT if name == "edit" else CONTINUE
    temperature, top_p = (TEMPERATURE, TOP_P) if name == "sampled" else (0.0, 1.0)
    prompts = [prompt_of_length(model, prompt_tokens, index, instruction) for index in range(count)]
    requests = [Request(prompt, reply_tokens, temperature=temperature, top_p=top_p) for prompt in prompts]
    return Workload(name, size, requests, count if name == "batch" else 1)


def _from_file(wanted: UserPrompts, model: Model) -> Workload:
    path = Path(wanted.path)
    prompts = read_prompts(path)
    concurrency = int(wanted.concurrency or min(len(prompts), DEFAULT_BATCH))
    if concurrency > len(prompts):
        raise CourseError(
            f"{concurrency} users at once need {concurrency} prompts, and {path.name} has {len(prompts)}: "
            "add prompts, or lower the concurrency."
        )
    requests = []
    for number, prompt in enumerate(prompts, start=1):
        try:
            tokens = encode_prompt(model.tokenizer, prompt.messages)
            requests.append(model.checked(Request(tokens, int(prompt.max_tokens or wanted.max_new_tokens))))
        except CourseError as error:
            raise CourseError(f"Prompt {number} of {path.name}: {error}") from error
    return Workload(path.name, "custom", requests, concurrency)
