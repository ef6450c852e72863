"""A server to put under load: one of the course's engines behind its own server, or the user's at a URL."""

import asyncio
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from engines.adapters import LoadedEngine
from engines.errors import CourseError
from engines.mini.text import encode_prompt
from engines.models import Model
from engines.process.child import Child
from engines.protocol import Capacity, Request
from engines.service.server import listening, open_port
from engines.service.worker import Worker, capacity_for
from helpers.measure import clients, results
from helpers.measure.traffic import Traffic, tagged
from helpers.parts import prepared

TIMEOUT_S = 120  # of silence from a server, before a request counts as failed
Outcomes = tuple[list[dict[str, Any]], float]  # what `clients.main` sends back


@contextmanager
def client_process(url: str, bodies: list[Any], arrivals: list[float], timeout: float, send_key: bool) -> Iterator[Any]:
    """Yields a function that waits for the outcomes."""
    settings = (url, bodies, arrivals, timeout, send_key)
    with Child("The clients' process", clients.__file__, *settings, advice="try a lighter load") as child:
        yield lambda: child.receive(arrivals[-1] + 10 * timeout + 600)


class Local:
    """The worker runs only inside `send`, on this thread, and always from a cold prefix cache."""

    def __init__(self, worker: Worker, url: str, timeout: float = 600) -> None:
        self.worker, self.url, self.timeout = worker, url, timeout

    def send(self, bodies: list[dict[str, Any]], arrivals: list[float]) -> Outcomes:
        self.worker.engine.reset_prefix_cache()
        streamed = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        with client_process(self.url, [body | streamed for body in bodies], arrivals, self.timeout, False) as wait:
            return self.worker.run_beside(wait)

    def stamped(self, points: list[results.Result], note: str) -> list[results.Result]:
        engine = self.worker.engine
        about = results.about_engine(engine.spec.text, engine.details)
        about["versions"] = about["versions"] | {name: version(name) for name in ("fastapi", "uvicorn")}
        about["prefix_cache"] = "cold"
        return results.stamped([about | point for point in points], engine.model.name, engine.device, note)


class Remote:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self.url, self.timeout = base_url(url), timeout
        key = os.environ.get(clients.KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CourseError(f"{clients.KEY_VARIABLE} holds a character that no key has: set it again.")
        with ThreadPoolExecutor(1) as pool:  # a notebook's own thread already runs an event loop
            self.model = model or pool.submit(asyncio.run, clients.first_model(self.url, timeout)).result() or "default"

    def send(self, bodies: list[dict[str, Any]], arrivals: list[float]) -> Outcomes:
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        with client_process(self.url, [body | streamed for body in bodies], arrivals, self.timeout, True) as wait:
            return wait()

    def stamped(self, points: list[results.Result], note: str) -> list[results.Result]:
        about = {"engine": self.url, "dtype": "unknown", "versions": {}, "note": "", "prefix_cache": "not reset"}
        # A server may name its model by a path on its own disk.
        about |= {"device": "a server at that URL", "model": os.path.basename(self.model) or self.model}
        return results.stamped([about | point for point in points], "", "cpu", note)


def is_url(target: object) -> bool:
    return isinstance(target, str) and "://" in target


def base_url(url: str) -> str:
    """What comes before /chat/completions. It is stored with the results, so it may hold no secret."""
    try:
        parts = urlsplit(url.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise CourseError("That is no server's URL: give one like http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise CourseError(f"The URL would be stored, so it may hold no password or query: set {clients.KEY_VARIABLE}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def longest_request(traffic: Traffic, model: Model) -> int:
    """In tokens. A prompt that the model cannot take is refused here, before any time is spent."""
    longest = 0
    for number, chat in enumerate(traffic.chats, start=1):
        try:
            prompt = encode_prompt(model.tokenizer, tagged(chat.messages, 0))
            request = model.checked(Request(prompt, int(chat.max_tokens or traffic.max_new_tokens)))
        except CourseError as error:
            raise CourseError(f"Prompt {number} of {traffic.name}: {error}") from error
        longest = max(longest, len(prompt) + request.max_new_tokens)
    return longest + 8  # another tag may take a few more tokens


@contextmanager
def open_endpoint(
    target: str | LoadedEngine, traffic: Traffic, model: str | None, timeout: float, concurrency: int | None
) -> Iterator[Local | Remote]:
    if isinstance(target, str) and is_url(target):
        yield Remote(target, model, timeout)
        return
    with ExitStack() as stack:
        if isinstance(target, str):
            spec = prepared(target)
            chosen = Model(model)
            capacity = capacity_for(spec, chosen, longest_request(traffic, chosen), concurrency)
            target = stack.enter_context(LoadedEngine(spec, chosen, capacity))
        else:
            capacity = Capacity(concurrency or target.capacity.requests, longest_request(traffic, target.model))
        worker = Worker(target, capacity, max_waiting=sys.maxsize)  # an overload shows as latency, and not as refusals
        yield Local(worker, stack.enter_context(listening(worker, open_port())), timeout)
