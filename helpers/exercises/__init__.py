"""`check`, `hint` and `solution`. Each lesson's exercises are in the module with its number."""

import inspect
import pkgutil
from importlib import import_module

from helpers.display import in_notebook
from helpers.errors import CourseError
from helpers.exercises.checking import NOT_STARTED, Exercise, Function


def all_exercises() -> dict[str, Exercise]:
    lessons = [module.name for module in pkgutil.iter_modules(__path__) if module.name.startswith("lesson")]
    listed = [exercise for lesson in lessons for exercise in import_module(f"{__name__}.{lesson}").EXERCISES]
    return {exercise.solution.__name__: exercise for exercise in listed}


def _find(function: Function | str) -> Exercise:
    name, exercises = getattr(function, "__name__", str(function)), all_exercises()
    if name not in exercises:
        raise CourseError(f"There is no exercise '{name}': keep the name that the lesson gave the function.")
    return exercises[name]


def check(attempt: Function) -> None:
    """Say whether a learner's function is right. A wrong one never stops the notebook."""
    if not callable(attempt):
        raise CourseError("check needs the function itself: write its name without quotes or brackets.")
    fault, name = _find(attempt).fault(attempt), attempt.__name__
    if fault is None:
        print(f"✓ {name} is right.")
    elif fault == NOT_STARTED:
        print(f"○ Not solved yet: {fault}. Stuck? Run hint({name}) or solution({name}).")
    else:
        print(f"✗ Not quite: {fault}. Stuck? Run hint({name}).")


def hint(function: Function | str) -> None:
    print(_find(function).hint)


def solution(function: Function | str) -> None:
    answer = _find(function).solution
    lines, _ = inspect.getsourcelines(answer)
    signature_end = next(number for number, line in enumerate(lines) if line.rstrip().endswith(":"))
    # Without its annotations, whose names the learner's notebook may not have imported.
    source = f"def {answer.__name__}({', '.join(inspect.signature(answer).parameters)}):\n"
    source += "".join(lines[signature_end + 1 :])
    if in_notebook():
        from IPython.display import Code, display

        display(Code(source, language="python"))
    else:
        print(source)
