"""The names that lessons import. Each loads on first use, so `import helpers` does not wait for PyTorch."""

import os
from importlib import import_module
from typing import Any

# These libraries would otherwise report their use. A lesson that imports one before `helpers` must set its own.
for _setting in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_setting, "1")

_HOMES = {
    "CourseError": "errors",
    "model_name": "models",
    "model_folder": "models",
    "default_device": "machine",
    "default_dtype": "machine",
    "synchronize": "machine",
    "begin": "lesson",
    "have": "lesson",
    "progress": "display",
    "doctor": "availability",
    "load_engine": "backends",
    "race": "measure.harness",
    "load_results": "measure.results",
    "table": "measure.results",
    "ladder": "measure.charts",
    "show": "measure.charts",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(f"helpers.{_HOMES[name]}"), name)
