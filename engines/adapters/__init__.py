"""One small adapter per engine, all behind `protocol.Engine`."""

from collections.abc import Callable
from typing import Self

from engines import machine
from engines.adapters.own import own_spec
from engines.adapters.registry import Spec
from engines.adapters.remote import EngineProcess
from engines.adapters.sizes import Sizes
from engines.display import quiet_libraries
from engines.errors import CourseError, explaining_memory
from engines.mini.text import TextStream
from engines.models import Model
from engines.process.ranks import is_rank
from engines.protocol import Capacity, Engine, Job, Request, Take, take_from


class LoadedEngine:
    """An engine with its model. Use it in a `with` block, which gives its memory back."""

    def __init__(self, spec: Spec, model: Model, capacity: Capacity) -> None:
        quiet_libraries()
        spec.check_model(model.folder)
        self.spec, self.model, self.device = spec, model, machine.default_device()
        self.capacity = capacity
        self.sizes = Sizes.of(spec, model.folder, self.device)
        needed = self.sizes.memory(capacity)
        if 2 * needed > machine.free_memory(self.device):  # collecting garbage is slow, so only when memory is tight
            machine.release_memory()
        if needed > (free := machine.free_memory(self.device)):
            raise CourseError(
                f"{spec.text} needs {needed / 1e9:.1f} GB for this model and load, and {free / 1e9:.1f} GB is free: "
                "close other notebooks, or choose a smaller model or fewer prompts at once."
            )
        with explaining_memory(spec.text):
            apart = spec.runs_apart and not (spec.ranks and is_rank())
            adapter = EngineProcess if apart else spec.adapter
            self.engine: Engine = adapter(spec, model.folder, capacity)
        self.details = self.engine.details

    def run(self, take: Take) -> None:
        with explaining_memory(self.spec.text):
            self.engine.run(take)

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, as a benchmark must before it repeats them. The engine must be idle."""
        if reset := getattr(self.engine, "reset_prefix_cache", None):
            reset()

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
        self.engine.close()
        machine.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def runnable(engine: str | type) -> Spec:
    """The engine's spec, or the reason why this machine cannot run it, before any download."""
    spec = Spec.parse(engine) if isinstance(engine, str) else own_spec(engine)
    if reason := spec.why_missing():
        raise CourseError(f"{spec.text} {reason}.")
    if spec.kind.cpu_only and machine.default_device() != "cpu":
        raise CourseError(f"{spec.name} runs on the CPU, and so must what it races: set TPS_DEVICE=cpu.")
    return spec


def load_engine(engine: str | type, model: str | None = None, capacity: Capacity | None = None) -> LoadedEngine:
    return LoadedEngine(runnable(engine), Model(model), capacity or Capacity())
