"""Every engine: its adapter, its options, what it needs of the machine, and which models it refuses."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.adapters import needs, refusals
from engines.errors import CourseError
from engines.mine.parts import STAGE_OPTIONS, implied_options
from engines.process.ranks import why_no_ranks

FLOATS = ("fp32", "bf16", "fp16")
DRAFTERS = ("ngram", "draft", "redrafter")
QUANTIZATIONS = ("fp8", "awq", "int8", "int4")
NOT_SHARDED = (("tpN", "int8"), ("tpN", "int4"), ("tpN", "fp8"), ("tpN", "kernels"))
VENDOR_FORMATS = (("bf16", "fp16"), ("fp8", "awq"))
SORTED = ("sorted",)  # the harness sorts the texts by length, and cuts them into batches with little padding
Need = Callable[[], str | None]


@dataclass(frozen=True, eq=False)
class Kind:
    adapter: str  # module:class
    choices: tuple[tuple[str, ...], ...]  # at most one option from each group
    module: str | None = None  # an optional package, installed by the extra that has the engine's name
    need: Need | None = None
    option_needs: dict[str, Need] = field(default_factory=dict)
    refuse: Callable[[Path, frozenset[str]], None] | None = None
    cpu_only: bool = False
    paged: bool = False  # it takes KV cache blocks as replies grow, so its requests can share a smaller cache
    implied: Callable[[frozenset[str]], list[str]] = lambda options: []  # options that hold without being typed
    learners_code: bool = False  # it runs in its own process, so that a crash or an endless loop can be stopped
    vendor: bool = False  # it runs in its own process, in the environment that `tps setup` makes
    private_network: bool = False  # its ranks listen on every interface, so they get a network of their own
    own_class: Any = None  # for an engine that the user wrote


def int8_by_default(options: frozenset[str]) -> list[str]:
    return [] if "int4" in options else ["int8"]


KINDS = {
    "hf": Kind("hf:HuggingFace", (FLOATS, ("compile", "ngram", "draft")), option_needs={"compile": needs.cpp_compiler}),
    "mini": Kind(
        "mini:Mini",
        (FLOATS, ("int8", "int4", "fp8"), ("fp8", "fp16", "fp32"), ("eager", "kernels"), DRAFTERS, *NOT_SHARDED),
        option_needs={"tpN": why_no_ranks, "fp8": needs.fp8_tensor_cores},
        refuse=refusals.mini,
        paged=True,
    ),
    "mine": Kind(
        "mine:Mine",
        (FLOATS, STAGE_OPTIONS, ("interpret",)),
        option_needs={"interpret": needs.triton},
        refuse=refusals.mine,
        implied=implied_options,
        learners_code=True,
    ),
    "onnx": Kind("onnx:Onnx", (("fp32",), ("int8",), ("ngram",)), refuse=refusals.mini, cpu_only=True),
    "paddle": Kind(
        "paddle:Paddle",
        (("fp32",), ("tpN",)),
        option_needs={"tpN": needs.private_ranks},
        refuse=refusals.paddle,
        cpu_only=True,
        vendor=True,
        private_network=True,
    ),
    "ort-genai": Kind(
        "peers:OrtGenAi", (("int8", "int4"),), module="onnxruntime_genai", cpu_only=True, implied=int8_by_default
    ),
    "llama-cpp": Kind(
        "peers:LlamaCpp", (("int8", "int4"),), module="llama_cpp", cpu_only=True, implied=int8_by_default
    ),
    "turbomind": Kind(
        "turbomind:TurboMind", (*VENDOR_FORMATS, ("v0.17",)), refuse=refusals.turbomind, paged=True, vendor=True
    ),
    "tensorrt-llm": Kind("tensorrt_llm:TensorRtLlm", VENDOR_FORMATS, refuse=refusals.tensorrt_llm, vendor=True),
}
ENCODERS = {
    "hf": Kind("encoders.libraries:HuggingFace", (FLOATS, SORTED)),
    "onnx": Kind("encoders.libraries:Onnx", (("fp32",), SORTED), cpu_only=True),
    "openvino": Kind("encoders.libraries:OpenVino", (("fp32", "bf16"), SORTED), module="openvino", cpu_only=True),
    "turbo": Kind(
        "encoders.turbo:Turbo",
        (("fp32",), ("mkl", "openblas"), SORTED),
        need=needs.turbo_python,
        refuse=refusals.turbo,
        cpu_only=True,
    ),
    "packed": Kind("encoders.libraries:Packed", (FLOATS,)),
}


@dataclass(frozen=True)
class Spec:
    """An engine's name and options, such as `mini+bf16`."""

    text: str  # as typed
    name: str
    kind: Kind
    options: frozenset[str]
    ranks: int = 0  # N of +tpN

    @classmethod
    def parse(cls, text: str, kinds: dict[str, Kind] = KINDS, noun: str = "engine") -> "Spec":
        name, *options = (part.strip() for part in text.lower().split("+"))
        if name not in kinds:
            raise CourseError(f"There is no {noun} '{name}': choose from {', '.join(kinds)}.")
        degrees = {int(option[2:]) for option in options if re.fullmatch("tp[1-9][0-9]?", option)}
        if len(degrees) > 1:
            raise CourseError(f"'{text}' names two numbers of ranks: keep one.")
        options = [re.sub("^tp[1-9][0-9]?$", "tpN", option) for option in options]
        known = list(dict.fromkeys(option for group in kinds[name].choices for option in group))
        for option in options:
            if option not in known:
                raise CourseError(f"{name} has no option '+{option}': choose from +{', +'.join(known)}.")
        for group in kinds[name].choices:
            if len(clash := [option for option in group if option in options]) > 1:
                raise CourseError(f"+{clash[0]} and +{clash[1]} exclude each other: keep one in '{text}'.")
        options += kinds[name].implied(frozenset(options))
        return cls(text.strip(), name, kinds[name], frozenset(options), max(degrees, default=0))

    def why_missing(self, in_this_process: bool = False) -> str | None:
        """The rest of a sentence that begins with this engine's name, or None if it runs on this machine."""
        kind = self.kind
        if kind.module and (reason := needs.extra(self.name, kind.module)):
            return reason
        for need in (kind.need, *map(kind.option_needs.get, sorted(self.options))):
            if need and (reason := need()):
                return reason
        if kind.vendor:
            return needs.vendor_environment(self.environment, in_this_process)
        return needs.devices_for(self.ranks) if self.ranks and not kind.cpu_only else None

    def check_model(self, folder: Path) -> None:
        """Raise this engine's refusal of a model, if it has one. No weights are loaded."""
        if self.kind.refuse:
            self.kind.refuse(folder, self.options)
        if self.ranks:
            refusals.refuse_uneven_split(folder, self.ranks)

    @property
    def adapter(self) -> Any:
        """The adapter's class. It is imported only now, since it may need a vendor's package."""
        return pkgutil.resolve_name(f"engines.adapters.{self.kind.adapter}")

    @property
    def runs_apart(self) -> bool:
        return bool(self.kind.vendor or self.kind.learners_code or self.ranks)

    @property
    def environment(self) -> str:
        """The name that `tps setup` knows it by."""
        return f"{self.name}+v0.17" if "v0.17" in self.options else self.name

    @property
    def float_type(self) -> str | None:
        return next((option for option in FLOATS if option in self.options), None)

    @property
    def drafter(self) -> str | None:
        return next((option for option in DRAFTERS if option in self.options), None)

    @property
    def quantization(self) -> str | None:
        return next((option for option in QUANTIZATIONS if option in self.options), None)
