"""Run an engine in a process of its own, which may have another Python environment and returns all its memory.

The two sides exchange JSON lines over the child's standard streams, so nothing listens on a port. The child is
`helpers.backends.worker`, and it ends as soon as its input closes, even if this process is killed.
"""

import contextlib
import itertools
import json
import os
import queue
import subprocess
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import psutil

from helpers.backends.protocol import MAX_BATCH, Capacity, Details, Job, Take
from helpers.backends.spec import Spec
from helpers.environments import python_for
from helpers.errors import CourseError
from helpers.paths import PACKAGE

POLL_S = 0.002  # how soon a new or cancelled job is noticed while the engine is silent
# By location: putting the package's parent on the path could bring along this environment's PyTorch.
START_WORKER = (
    "import importlib.util as util, sys;"
    "spec = util.spec_from_file_location('helpers', sys.argv[1]);"
    "sys.modules['helpers'] = package = util.module_from_spec(spec);"
    "spec.loader.exec_module(package);"
    "from helpers.backends.worker import main; main()"
)


def send(stream: IO[str], **message: Any) -> None:
    stream.write(json.dumps(message) + "\n")
    stream.flush()


class EngineProcess:
    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        import torch

        self.name = spec.text
        self.log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [python_for(spec.name), "-P", "-c", START_WORKER, str(PACKAGE / "__init__.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
            start_new_session=True,  # an interrupt is this side's to handle
        )
        self.inbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        self.job_ids = itertools.count()
        try:
            self._send(engine=spec.text, folder=str(folder), capacity=asdict(capacity))
            self.details = Details(**self._wait_for("details"))
        except BaseException:
            self.close()
            raise

    def run(self, take: Take) -> None:
        running: dict[int, Job] = {}
        try:
            while True:
                if new := {next(self.job_ids): job for job in take(MAX_BATCH - len(running))}:
                    self._send(start=[(number, asdict(job.request)) for number, job in new.items()])
                    running |= new
                if not running:
                    return
                message = self._receive(POLL_S)
                if message.get("job") in running:
                    running[message["job"]].add(message["tokens"])
                if ended := [number for number, job in running.items() if job.done]:
                    self._send(cancel=ended)
                    running = {number: job for number, job in running.items() if number not in ended}
        finally:
            if running:
                self._send(cancel=list(running))

    def loss(self, tokens: list[int]) -> float:
        self._send(loss=tokens)
        return self._wait_for("loss")

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(self.process.pid).children(recursive=True) if self.alive else []:
                descendant.kill()
        self.process.kill()
        self.process.wait()
        self.reader.join()
        for stream in (self.process.stdin, self.process.stdout, self.log):
            with contextlib.suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def _send(self, **message: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # if the child is gone, `_receive` says why
            send(self.process.stdin, **message)

    def _read(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.endswith("\n"):
                self.inbox.put(json.loads(line))
        self.inbox.put(None)

    def _receive(self, timeout: float) -> dict[str, Any]:
        try:
            message = self.inbox.get(timeout=timeout)
        except queue.Empty:
            return {}
        if message is None:
            self.inbox.put(None)  # every later call gets the same answer
            status = self.process.wait()
            self.log.seek(0)
            last_words = "".join(f": {line.strip()[:200]}" for line in self.log.read().strip().splitlines()[-1:])
            raise CourseError(
                f"The {self.name} process died (exit status {status}{last_words}): check free memory and try again."
            )
        if "error" in message:
            raise CourseError(message["error"])
        return message

    def _wait_for(self, key: str) -> Any:
        while key not in (message := self._receive(1.0)):
            pass
        return message[key]
