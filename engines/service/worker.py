"""A bounded queue of replies in front of one engine."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from engines.adapters import LoadedEngine
from engines.adapters.registry import Spec
from engines.adapters.remote import EngineProcess
from engines.adapters.sizes import Sizes
from engines.errors import CourseError, first_line
from engines.machine import default_device, free_memory
from engines.models import Model
from engines.protocol import DEFAULT_BATCH, MAX_BATCH, Capacity, Job
from engines.service.reply import Reply

MAX_WAITING = 64
# Sending a chunk takes about 0.1 ms of Python's time, which the engine and the new requests need too.
MAX_CHUNKS_PER_S = 2500
FEW_STREAMS = 8  # so few are never held back
POLL_S = 0.05  # how soon an idle thread notices that it should stop
STOPPING = "The service is stopping: ask again once it has restarted."
Outcome = TypeVar("Outcome")


class QueueFull(CourseError):
    pass


def capacity_for(spec: Spec, model: Model, length: int, requests: int | None = None) -> Capacity:
    """The KV cache gets at most half of the spare memory, and unless told otherwise the batch is sized to suit it."""
    if requests and requests > MAX_BATCH:
        raise CourseError(f"No engine runs {requests:,} requests at once: choose a concurrency of up to {MAX_BATCH}.")
    device = default_device()
    length = min(length, model.context)
    sizes = Sizes.of(spec, model.folder, device)
    fitting = max((free_memory(device) - sizes.weights) // max(2 * length * sizes.kv_per_token, 1), 1)
    usual = MAX_BATCH if device == "cuda" else DEFAULT_BATCH  # a larger batch gains nothing on a CPU
    if not spec.kind.paged:
        return Capacity(requests or min(fitting, usual), length)
    requests = requests or usual
    return Capacity(requests, length, cache_tokens=min(fitting, requests) * length)


class Worker:
    """Any thread may submit. The engine works on whichever thread calls `run`.

    That is best the thread that loaded it: on a CPU, each thread that runs PyTorch gets an OpenMP pool of its own,
    and two pools on the same cores slow each other.
    """

    def __init__(self, engine: LoadedEngine, capacity: Capacity, max_waiting: int = MAX_WAITING) -> None:
        self.engine, self.capacity, self.max_waiting = engine, capacity, max_waiting
        self.max_length = min(capacity.length, engine.model.context)
        self.waiting: list[Reply] = []
        self.running: list[Reply] = []
        self.closed = self.engine_asked = False
        self.lock, self.arrival = threading.Lock(), threading.Event()

    def submit(self, *replies: Reply) -> None:
        """Queue all of the replies, or none of them."""
        for reply in replies:
            self.engine.model.checked(reply.job.request, self.max_length)
        room = self.capacity.requests + self.max_waiting
        if len(replies) > room:
            raise CourseError(f"This service holds {room} replies at most: ask for fewer.")
        with self.lock:
            self._forget_ended()
            if len(self.running) + len(self.waiting) + len(replies) > room:
                raise QueueFull("The queue is full: try again in a moment.")
            for reply in replies:
                if self.closed:
                    reply.end("error", STOPPING)
                else:
                    self.waiting.append(reply)
        self.arrival.set()

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Serve until closed, or until `until()` is true and every reply has ended."""
        while not self.closed:
            self.arrival.clear()
            finished = until()
            if self.waiting:
                self._run_engine()
            elif finished:
                return
            else:
                self.arrival.wait(POLL_S)

    def run_beside(self, feed: Callable[[], Outcome]) -> Outcome:
        """Serve on this thread while another calls `feed`, which must return once the worker is closed."""
        with ThreadPoolExecutor(1) as pool:
            try:
                feeding = pool.submit(feed)
                self.run(until=feeding.done)
            except BaseException:
                self.close()
                raise
            return feeding.result()

    def pause(self) -> float:
        """The least time between two chunks of one stream. It keeps all streams together under MAX_CHUNKS_PER_S."""
        streams = len(self.running)
        return streams / MAX_CHUNKS_PER_S if streams > FEW_STREAMS else 0.0

    def why_unhealthy(self) -> str | None:
        """Why no request could be answered. A full queue is no such reason, because it passes."""
        if self.closed:
            return STOPPING
        engine = self.engine.engine
        if isinstance(engine, EngineProcess) and engine.process.poll() is not None:
            return "The engine's process has died: restart the service."
        return None

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for reply in self.running + self.waiting:
                reply.end("error", STOPPING)

    def _run_engine(self) -> None:
        self.engine_asked = False
        try:
            self.engine.run(self._take)
            reason = "The engine dropped this reply: ask again."
        except Exception as error:
            reason = str(error) if isinstance(error, CourseError) else f"The engine failed: {first_line(error)}."
        with self.lock:
            # A batch fails together. If the engine failed before it took any job, waiting longer will not help.
            for reply in self.running if self.engine_asked else self.waiting:
                reply.end("error", reason)
            self._forget_ended()

    def _take(self, room: int) -> list[Job]:
        self.engine_asked = True
        if not self.waiting:  # the usual case, on every step
            return []
        with self.lock:
            self._forget_ended()
            room = min(room, self.capacity.requests - len(self.running))
            taken, self.waiting = self.waiting[:room], self.waiting[room:]
            self.running += taken
        return [reply.job for reply in taken]

    def _forget_ended(self) -> None:
        self.waiting = [reply for reply in self.waiting if not reply.ended]
        self.running = [reply for reply in self.running if not reply.ended]
