"""One reply in flight: tokens come in from the engine, and pieces of text go out."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from engines.mini.text import TextStream, safe_length
from engines.protocol import Job, Request


@dataclass(frozen=True)
class Piece:
    text: str  # new since the last piece
    tokens: int  # generated so far
    finish: str | None = None  # on the last piece: "stop", "length", "cancelled" or "error"
    error: str = ""


class Reply:
    """`deliver` gets the first text at once, more every `interval` tokens, and exactly one last piece.

    It is called on the engine's thread, so it must not block. After each piece, `pause` gives the seconds during which
    new text is held back, to go out with a later token.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Any,
        deliver: Callable[[Piece], object],
        stops: Sequence[str] = (),
        interval: int = 1,
        pause: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.job = Job(request, self._add)
        self.stream = TextStream(tokenizer)
        self.deliver, self.stops, self.interval = deliver, stops, interval
        self.sent = self.unsent = ""
        self.tokens, self.next_send = 0, 1
        self.pause = pause
        self.paused_until = 0.0
        self.ended = False
        self.finish = ""
        self.lock = threading.RLock()  # any thread may end a reply while the engine adds to it

    def end(self, finish: str = "cancelled", error: str = "", text: str = "") -> None:
        """Free the engine's work on it. Ending it again does nothing."""
        with self.lock:
            if not self.ended:
                self.job.done = self.ended = True
                self.finish = finish
                self.sent += text
                self.deliver(Piece(text, self.tokens, finish, error))

    def _add(self, tokens: list[int]) -> None:
        request = self.job.request
        with self.lock:
            for token in tokens:  # one by one, so the result does not depend on how an engine groups them
                self.tokens += 1
                model_ended = token in request.end_tokens
                last = model_ended or self.tokens == request.max_new_tokens
                self.unsent += "" if model_ended else self.stream.add([token])
                self.unsent += self.stream.finish() if last else ""
                if found := [self.unsent.index(stop) for stop in self.stops if stop in self.unsent]:
                    self.end("stop", text=self.unsent[: min(found)])
                elif last:
                    self.end("stop" if model_ended else "length", text=self.unsent)
                if self.ended:
                    return
            is_due = self.tokens >= self.next_send and time.perf_counter() >= self.paused_until
            if is_due and (length := safe_length(self.unsent, self.stops)):
                text, self.unsent = self.unsent[:length], self.unsent[length:]
                self.sent += text
                self.next_send = self.tokens + self.interval
                self.paused_until = time.perf_counter() + self.pause()
                self.deliver(Piece(text, self.tokens))
