"""A plausible wrong answer to every exercise, written apart from its checker, and words that must name it."""

import pkgutil
from importlib import import_module

WRONG = {
    name: answer
    for module in pkgutil.iter_modules(__path__)
    for name, answer in import_module(f"{__name__}.{module.name}").WRONG.items()
}
