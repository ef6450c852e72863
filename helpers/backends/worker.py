"""The child's side of `process.EngineProcess`."""

import json
import os
import queue
import sys
import threading
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from helpers.backends import start_adapter
from helpers.backends.process import send
from helpers.backends.protocol import Capacity, Job, Request, take_from
from helpers.backends.spec import Spec
from helpers.errors import CourseError, explaining_memory, first_line


class Worker:
    def __init__(self, output: IO[str]) -> None:
        self.output = output
        self.orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.jobs: dict[int, Job] = {}
        self.waiting: list[Job] = []
        self.lock = threading.Lock()

    def listen(self) -> None:
        """Runs beside the engine, so that jobs start and stop while it works."""
        for line in sys.stdin:
            message = json.loads(line)
            with self.lock:
                for number, fields in message.get("start", []):
                    self.jobs[number] = self._job(number, Request(**fields))
                    self.waiting.append(self.jobs[number])
                for number in message.get("cancel", []):
                    self.jobs.pop(number).done = True
            if "cancel" not in message:
                self.orders.put(message)
        os._exit(0)  # the parent is gone

    def _job(self, number: int, request: Request) -> Job:
        return Job(request, lambda tokens: send(self.output, job=number, tokens=tokens))

    def take(self, room: int) -> list[Job]:
        with self.lock:
            self.waiting[:] = [job for job in self.waiting if not job.done]
            return take_from(self.waiting)(room)

    def serve(self) -> None:
        engine, name = None, "The engine"
        while True:
            order = self.orders.get()
            try:
                with explaining_memory(name):
                    if engine is None:
                        name = order["engine"]
                        engine = start_adapter(Spec.parse(name), Path(order["folder"]), Capacity(**order["capacity"]))
                        versions = {library: version(library) for library in ("torch", "transformers")}
                        details = replace(engine.details, versions=versions | engine.details.versions)
                        send(self.output, details=asdict(details))
                    elif "loss" in order:
                        send(self.output, loss=engine.loss(order["loss"]))
                    else:
                        engine.run(self.take)
            except CourseError as error:
                send(self.output, error=str(error))
            except Exception as error:
                send(self.output, error=f"{name} failed ({first_line(error)}): run `tps doctor` to check its set-up.")


def main() -> None:
    # Vendors print from Python and from C++, so keep the real standard output for messages alone.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(output)
    threading.Thread(target=worker.listen, daemon=True).start()
    worker.serve()
