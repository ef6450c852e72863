"""The names that lessons import. Each loads on first use, so `import helpers` does not wait for PyTorch."""

from importlib import import_module
from typing import Any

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
