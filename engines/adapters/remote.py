"""Run an engine in a process of its own, which may have another Python environment and returns all its memory."""

import itertools
import time
from pathlib import Path
from typing import Any

from engines.adapters.registry import Spec
from engines.errors import CourseError
from engines.process.child import Child
from engines.process.environments import python_for
from engines.protocol import Capacity, Job, Take

POLL_S = 0.002  # how soon a new or cancelled job is noticed while the engine is silent
BUILD_TIMEOUT_S = 2 * 3600  # loading and `loss` may build an engine
STEP_TIMEOUT_S = 1200  # a step may compile kernels
MINE_TIMEOUT_S = 300  # a learner's endless loop should show sooner than that
MINE_ADVICE = "look for an endless loop or a crash in your parts, and race an earlier stage to narrow it down"


class EngineProcess:
    """The other side is `worker.py`. Each message is a pair: its kind, and its content."""

    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        self.child = Child(
            f"The {spec.text} process",
            Path(__file__).with_name("worker.py"),
            *(spec.text, str(folder), capacity),
            advice=MINE_ADVICE if spec.kind.learners_code else "check free memory and try again",
            python=python_for(spec.environment),
            ranks=spec.ranks,
            private_network=spec.kind.private_network,
        )
        self.process = self.child.process
        self.build_timeout = 3 * MINE_TIMEOUT_S if spec.kind.learners_code else BUILD_TIMEOUT_S
        self.step_timeout = MINE_TIMEOUT_S if spec.kind.learners_code else STEP_TIMEOUT_S
        self.batch_slots = capacity.batch_slots
        self.job_ids = itertools.count()
        try:
            self.details = self._wait_for("details")
        except BaseException:
            self.close()
            raise

    def run(self, take: Take) -> None:
        running: dict[int, Job] = {}
        last_heard = time.monotonic()
        try:
            while True:
                if new := {next(self.job_ids): job for job in take(self.batch_slots - len(running))}:
                    self.child.send(("start", {number: job.request for number, job in new.items()}))
                    running |= new
                if not running:
                    return
                for heard in range(len(running)):  # a step sends one message for each job
                    if not (message := self.child.poll(0 if heard else POLL_S)):
                        break
                    _deliver(*_checked(message), running)
                    last_heard = time.monotonic()
                if time.monotonic() - last_heard > self.step_timeout:
                    raise self.child.give_up(self.step_timeout)
                if ended := [number for number, job in running.items() if job.done]:
                    self.child.send(("cancel", ended))
                    running = {number: job for number, job in running.items() if number not in ended}
        finally:
            if running:
                self.child.send(("cancel", list(running)))

    def loss(self, tokens: list[int]) -> float:
        self.child.send(("loss", tokens))
        return self._wait_for("loss")

    def reset_prefix_cache(self) -> None:
        self.child.send(("reset", None))
        self._wait_for("reset")

    def close(self) -> None:
        self.child.close()

    def _wait_for(self, wanted: str) -> Any:
        while True:  # tokens of cancelled jobs may come first
            kind, content = _checked(self.child.receive(self.build_timeout))
            if kind == wanted:
                return content


def _checked(message: tuple[str, Any]) -> tuple[str, Any]:
    kind, content = message
    if kind == "error":
        raise CourseError(content)
    return message


def _deliver(kind: str, content: Any, running: dict[int, Job]) -> None:
    if kind == "tokens":
        number, tokens, logprobs, cached_tokens = content
        if job := running.get(number):
            job.logprobs += logprobs
            job.cached_tokens = cached_tokens
            job.add(tokens)
