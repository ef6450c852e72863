"""One small adapter per engine, all behind `protocol.Engine`."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Self

from helpers.backends.protocol import Capacity, Engine, Job, Request, Take, take_from
from helpers.backends.spec import Spec
from helpers.backends.text import TextStream
from helpers.errors import CourseError, explaining_memory
from helpers.models import encode_prompt, end_tokens, load_config, load_tokenizer, model_folder, model_name


def start_adapter(spec: Spec, folder: Path, capacity: Capacity) -> Engine:
    """The engine itself, in this process."""
    module, _, adapter = spec.kind.adapter.partition(":")
    return getattr(import_module(f"helpers.backends.{module}"), adapter)(spec, folder, capacity)


class Model:
    """A model's folder and tokenizer, and the rules for what it can be asked."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or model_name()
        self.folder = model_folder(self.name)
        self.config = load_config(self.folder)
        architecture = (self.config.architectures or [self.config.model_type])[0]
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise CourseError(
                f"'{self.name}' is a {architecture}, which does not generate text: choose a causal model."
            )
        self.tokenizer = load_tokenizer(self.folder)
        self.end_tokens = end_tokens(self.folder, self.tokenizer)
        self.context: int = getattr(self.config, "max_position_embeddings", 2048)

    def request(
        self,
        prompt: str | list[int],
        max_new_tokens: int = 64,
        raw: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Request:
        """A checked request that ends where the model ends its reply."""
        tokens = encode_prompt(self.tokenizer, prompt, raw) if isinstance(prompt, str) else prompt
        return self.checked(Request(tokens, max_new_tokens, self.end_tokens, temperature, top_p, seed))

    def checked(self, request: Request) -> Request:
        if not request.prompt:
            raise CourseError("The prompt is empty: give the model some text.")
        if request.max_new_tokens < 1:
            raise CourseError(f"A reply of {request.max_new_tokens} tokens is not possible: ask for at least 1.")
        if not (0 <= request.temperature <= 2 and 0 < request.top_p <= 1):
            raise CourseError("Sampling needs a temperature from 0 to 2 and a top_p above 0 and up to 1.")
        if len(request.prompt) + request.max_new_tokens > self.context:
            raise CourseError(
                f"A prompt of {len(request.prompt):,} tokens and a reply of {request.max_new_tokens:,} exceed this "
                f"model's context window of {self.context:,}: shorten one of them."
            )
        return request


class LoadedEngine:
    """An engine with its model. Use it in a `with` block, which gives its memory back."""

    def __init__(self, spec: Spec, model: Model, capacity: Capacity) -> None:
        from helpers.backends.process import EngineProcess
        from helpers.backends.ranks import is_rank
        from helpers.backends.sizes import Sizes
        from helpers.display import quiet_libraries
        from helpers.machine import default_device, free_memory

        quiet_libraries()
        self.spec, self.model, self.device = spec, model, default_device()
        self.sizes = Sizes.of(spec, model.folder, self.device)
        needed, free = self.sizes.memory(capacity), free_memory(self.device)
        if needed > free:
            raise CourseError(
                f"{spec.text} needs {needed / 1e9:.1f} GB for this model and load, and {free / 1e9:.1f} GB is free: "
                "close other notebooks, or choose a smaller model or fewer prompts at once."
            )
        with explaining_memory(spec.text):
            apart = spec.runs_apart and not (spec.ranks and is_rank())
            self.engine = (EngineProcess if apart else start_adapter)(spec, model.folder, capacity)

    def run(self, take: Take) -> None:
        with explaining_memory(self.spec.text):
            self.engine.run(take)

    def complete(self, request: Request, on_text: Callable[[str], object] | None = None) -> Job:
        """Run one request to its end, passing its text to `on_text` as it appears."""
        stream = TextStream(self.model.tokenizer)
        job = Job(request, (lambda tokens: on_text(stream.add(tokens))) if on_text else None)
        self.run(take_from([job]))
        if on_text:
            on_text(stream.finish())
        return job

    def print_reply(self, prompt: str, max_new_tokens: int = 64) -> Job:
        """Stream one greedy reply to the screen."""
        job = self.complete(self.model.request(prompt, max_new_tokens), lambda text: print(text, end="", flush=True))
        print()
        return job

    def close(self) -> None:
        from helpers.machine import release_memory

        self.engine.close()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def runnable(engine: str) -> Spec:
    """The engine's spec, or the reason why this machine cannot run it, before any download."""
    from helpers.availability import why_missing
    from helpers.machine import default_device

    spec = Spec.parse(engine)
    if reason := why_missing(spec.text):
        raise CourseError(f"{spec.text} {reason}.")
    if spec.kind.cpu_only and default_device() != "cpu":
        raise CourseError(f"{spec.name} runs on the CPU, and so must what it races: set TPS_DEVICE=cpu.")
    return spec


def load_engine(engine: str, model: str | None = None, capacity: Capacity | None = None) -> LoadedEngine:
    return LoadedEngine(runnable(engine), Model(model), capacity or Capacity())
