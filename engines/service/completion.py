"""The answer to one request, in OpenAI's shapes: for a chat or a text, and whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from engines.models import public_name
from engines.protocol import Logprobs, Request
from engines.service.reply import Piece, Reply
from engines.service.settings import Settings
from engines.service.worker import Worker

Numbered = tuple[int, Piece]  # a piece, after the index of the choice that it belongs to
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "code": status}}


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


class Mailbox:
    """Carries pieces from the engine's thread to the event loop, which it wakes once a step and not once a piece."""

    def __init__(self) -> None:
        self.pending: deque[tuple[asyncio.Queue[Numbered], Numbered]] = deque()
        self.woken = False

    def post(self, loop: asyncio.AbstractEventLoop, pieces: asyncio.Queue[Numbered], index: int, piece: Piece) -> None:
        self.pending.append((pieces, (index, piece)))
        if not self.woken:
            self.woken = True
            loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self.woken = False  # first, so that a piece posted meanwhile is either seen here or wakes the loop again
        while self.pending:
            pieces, numbered = self.pending.popleft()
            pieces.put_nowait(numbered)


class Completion:
    """It has one reply for each choice. A subclass gives the names and the fields of its kind of request."""

    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(
        self, settings: Settings, requests: list[Request], worker: Worker, mailbox: Mailbox, interval: int
    ) -> None:
        model = worker.engine.model
        self.settings = settings
        self.tokenizer = model.tokenizer
        self.pieces: asyncio.Queue[Numbered] = asyncio.Queue()
        name = public_name(model.name)
        self.head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        post = partial(mailbox.post, asyncio.get_running_loop(), self.pieces)
        interval = interval if settings.stream else requests[0].max_new_tokens
        self.replies = [
            Reply(request, model.tokenizer, partial(post, index), settings.stop, interval, worker.pause)
            for index, request in enumerate(requests)
        ]
        self.tokens_sent = [0] * len(requests)

    async def whole(self) -> Response:
        choices = {}
        async for index, piece in self._pieces():
            if piece.error:
                raise HTTPException(500, piece.error)
            if piece.finish:
                choices[index] = self._choice(index, replace(piece, text=self.replies[index].sent))
        ordered = [choices[index] for index in sorted(choices)]
        return JSONResponse(self.head | {"object": self.WHOLE, "choices": ordered, "usage": self._usage()})

    async def events(self) -> AsyncIterator[str]:
        options = self.settings.stream_options
        async for index, piece in self._pieces():
            if piece.text or not piece.error:
                chunk = self.head | {"object": self.CHUNK, "choices": [self._choice(index, piece)]}
                yield event(chunk | {"usage": self._usage()} if options.continuous_usage_stats else chunk)
            if piece.error:  # the status line is long gone, so the error travels as an event
                yield event(error_body(500, piece.error))
                break
        else:
            if options.include_usage:
                yield event(self.head | {"object": self.CHUNK, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def close(self) -> list[Reply]:
        """Cancel whatever has not ended, and return the replies."""
        for reply in self.replies:
            reply.end("cancelled")
        return self.replies

    async def _pieces(self) -> AsyncIterator[Numbered]:
        """Every choice's pieces, to the last. A server that falls behind catches up with fewer, larger ones."""
        unfinished = len(self.replies)
        while unfinished:
            joined = dict([await self.pieces.get()])
            while not self.pieces.empty():
                index, piece = self.pieces.get_nowait()
                joined[index] = replace(piece, text=joined[index].text + piece.text) if index in joined else piece
            for index, piece in joined.items():
                unfinished -= piece.finish is not None
                yield index, self._checked(index, piece)

    def _checked(self, index: int, piece: Piece) -> Piece:
        """If a schema proves too costly in the middle of a reply, the grammar ends that reply early."""
        if piece.finish == "stop" and self.settings.wants_json:
            try:
                json.loads(self.replies[index].sent, parse_int=str)
            except (ValueError, RecursionError):
                return replace(piece, error="The JSON schema could not be followed to its end: simplify it.")
        return piece

    def _choice(self, index: int, piece: Piece) -> dict[str, Any]:
        job = self.replies[index].job
        before = self.tokens_sent[index]
        self.tokens_sent[index] = piece.tokens
        choice: dict[str, Any] = {"index": index, "finish_reason": None if piece.error else piece.finish}
        if job.request.top_logprobs is not None:
            noted = [each for each in job.logprobs[before : piece.tokens] if each[0][0] not in job.request.end_tokens]
            choice["logprobs"] = self._logprobs(noted)
        return choice | self._text(piece.text, is_first=before == 0)

    def _usage(self) -> dict[str, Any]:
        job = self.replies[0].job
        prompt = len(job.request.prompt)
        generated = sum(self.tokens_sent)
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if job.cached_tokens is None:
            return usage
        return usage | {"prompt_tokens_details": {"cached_tokens": job.cached_tokens}}

    def _spelled(self, logprobs: Logprobs) -> list[tuple[str, float]]:
        return [(self.tokenizer.decode([token]), max(logprob, LOWEST_LOGPROB)) for token, logprob in logprobs]

    def _text(self, text: str, is_first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, noted: list[Logprobs]) -> dict[str, Any]:
        raise NotImplementedError


class ChatCompletion(Completion):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _text(self, text: str, is_first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if is_first else {}  # it waits for text, or a benchmark would take it for a token
        return {"delta" if self.settings.stream else "message": role | {"content": text}}

    def _logprobs(self, noted: list[Logprobs]) -> dict[str, Any]:
        content = []
        for logprobs in noted:
            chosen, *likeliest = (
                {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}
                for text, logprob in self._spelled(logprobs)
            )
            content.append(chosen | {"top_logprobs": likeliest})
        return {"content": content}


class TextCompletion(Completion):
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def _text(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, noted: list[Logprobs]) -> dict[str, Any]:
        spelled = [self._spelled(logprobs) for logprobs in noted]
        return {
            "tokens": [each[0][0] for each in spelled],
            "token_logprobs": [each[0][1] for each in spelled],
            "top_logprobs": [dict(reversed(each)) for each in spelled],  # of two that look alike, the likelier stays
        }
