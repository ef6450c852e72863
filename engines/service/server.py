"""A worker behind OpenAI's API, on loopback."""

import asyncio
import gc
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect

from engines import protocol
from engines.adapters import LoadedEngine
from engines.errors import CourseError
from engines.models import public_name
from engines.service.chat import Chat, TextPrompt
from engines.service.completion import ChatCompletion, Completion, Mailbox, TextCompletion, error_body
from engines.service.limits import allow_many_connections
from engines.service.metrics import Metrics
from engines.service.settings import Settings
from engines.service.worker import MAX_WAITING, QueueFull, Worker

HOST = "127.0.0.1"
MAX_BODY_BYTES = 2**20


async def read_body(request: Request) -> bytes:
    # Any web page may post a form or plain text to this port. For JSON its browser asks first, and is refused.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "The body must be JSON: send the header Content-Type: application/json.")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over {MAX_BODY_BYTES:,} bytes: send a shorter conversation.")
    except ClientDisconnect as error:
        raise HTTPException(400, "The body ended early: send it again.") from error
    return bytes(body)


def make_app(worker: Worker, tokenizing: Executor, interval: int = 1) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # A web page can point a name of its own at 127.0.0.1, but its requests then carry that name.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    name = public_name(worker.engine.model.name)
    started = int(time.time())
    mailbox = Mailbox()
    metrics = Metrics(worker)
    watchers: set[asyncio.Task[Any]] = set()  # the event loop itself holds tasks only weakly

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        metrics.errors.labels(error.status_code).inc()
        return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        if reason := worker.why_unhealthy():
            raise HTTPException(503, reason)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        entry = {"id": name, "object": "model", "created": started, "owned_by": worker.engine.spec.text}
        return JSONResponse({"object": "list", "data": [entry]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, Chat, ChatCompletion)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await complete(request, TextPrompt, TextCompletion)

    async def complete(request: Request, asking: type[Settings], answering: type[Completion]) -> Response:
        arrived = time.perf_counter()
        try:
            settings = asking.parse(await read_body(request))
            # On the event loop, a long prompt would hold up the chunks of every open stream.
            loop = asyncio.get_running_loop()
            requests = await loop.run_in_executor(tokenizing, settings.requests, worker.engine, worker.max_length)
            completion = answering(settings, requests, worker, mailbox, interval)
            worker.submit(*completion.replies)
        except QueueFull as error:
            raise HTTPException(429, str(error), {"Retry-After": "1"}) from error
        except CourseError as error:
            raise HTTPException(400, str(error)) from error
        # After the body, the only message left to receive says that the client has gone or has been answered.
        watcher = asyncio.ensure_future(request.receive())
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        watcher.add_done_callback(lambda _: metrics.record(completion.close(), arrived))
        if settings.stream:
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        return await completion.whole()

    return app


def open_port(port: int = 0) -> socket.socket:
    """A listening socket, on a free port if given 0. Early clients wait in its backlog."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "there is no such port"
        raise CourseError(f"Port {port} cannot be opened ({reason}): choose another, or 0 for any free one.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small chunks are held back for 40 ms
    return listener


@contextmanager
def in_background(work: Callable[[], object], stop: Callable[[], object]) -> Iterator[None]:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextmanager
def short_collections() -> Iterator[None]:
    """Hide today's objects from the garbage collector. Searching all the libraries' would stop every stream."""
    if gc.get_freeze_count():  # the caller looks after that itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def listening(worker: Worker, listener: socket.socket, interval: int = 1) -> Iterator[str]:
    """Answer HTTP on another thread, and yield the base URL. The caller runs the worker."""
    settings: dict[str, Any] = {"loop": "asyncio", "http": "h11", "lifespan": "off", "ws": "none", "log_config": None}
    allow_many_connections()
    tokenizing = ThreadPoolExecutor(1)  # one thread, so that requests keep their order
    app = make_app(worker, tokenizing, interval)
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=2, **settings))
    server.config.load()  # here, where a broken install is seen, and not on the thread, where clients would just wait

    def stop() -> None:
        worker.close()  # first, so that every open stream gets its last event
        server.should_exit = True

    with listener, tokenizing, short_collections(), in_background(lambda: server.run([listener]), stop):
        yield f"http://{HOST}:{listener.getsockname()[1]}/v1"


@contextmanager
def serving(
    engine: LoadedEngine, capacity: protocol.Capacity, max_waiting: int = MAX_WAITING, interval: int = 1
) -> Iterator[str]:
    """The whole service in the background, so that this thread can be its client. Not for timing: see `Worker`."""
    worker = Worker(engine, capacity, max_waiting)
    with listening(worker, open_port(), interval) as url, in_background(worker.run, worker.close):
        yield url
