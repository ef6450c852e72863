"""Save and check the parts of `mine`. Each check runs in a process of its own, so no answer can hang the notebook."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import psutil

from engines.errors import CourseError, explaining_disk, first_line
from engines.mine import files
from engines.mine.install import load_part
from engines.mine.parts import PARTS, STAGE_OF, find_part, last_stage
from engines.process.channel import Channel
from engines.process.child import Child
from helpers.exercises import part_exercise

CHECK_TIMEOUT_S = 45
CHECK_MEMORY_BYTES = 3e9
MOST_PRINTED = 2000  # characters of a part's own output that are shown


def mine_magic(line: str, cell: str) -> None:
    """`%%mine NAME` saves the rest of the cell as the part NAME of your engine, and checks it."""
    name = find_part(line.strip()).name
    with explaining_disk(files.folder(), "TPS_RESULTS"):
        if remark := files.save_cell(name, (cell.strip("\n") + "\n").encode()):
            print(remark)
    print(check_part(name))


def my_part(name: str) -> Any:
    """Your saved version of a part, right or wrong, to try out in this notebook."""
    part = find_part(name)
    if (source := files.read(name)) is None:
        raise CourseError(f"You have not saved {name} yet: run its %%mine cell first.")
    return load_part(part, source)


def check_part(name: str) -> str:
    """Check a saved part, note the verdict for the engine, and return it in words."""
    source = files.read(name)
    if source is None or files.is_unfinished(source):
        return (
            f"○ {name} is not written yet: replace each `raise NotImplementedError` with your code. "
            f'Stuck? Run hint("{name}") or solution("{name}").'
        )
    printed, fault = _check_in_child(name, source)
    files.note_verdict(name, source, passed=fault is None)
    if fault is None:
        return f"{printed}✓ {name} is right, and is now part of your engine."
    return f'{printed}✗ {name} is not right yet: {fault}. Until it is, your engine uses mini\'s. Try hint("{name}").'


def check_edited_parts(names: Iterable[str] = PARTS) -> None:
    """Check the files that were changed in an editor, and name those that the engine will leave out."""
    for name in names:
        source = files.read(name)
        if source is None or files.is_unfinished(source) or files.has_passed(name, source):
            continue
        if files.has_failed(name, source):
            print(f"mine/{name}.py has not passed its check, so mini's {name} runs in its place.", file=sys.stderr)
        else:
            print(check_part(name), file=sys.stderr)


def prepare_mine(specs: Iterable[Any]) -> None:
    """Call this before loading engines, in case one of them is `mine`."""
    stage = max((last_stage(spec.options) for spec in specs if spec.kind.learners_code), default=0)
    check_edited_parts(name for name in PARTS if STAGE_OF[name] <= stage)


def prepared(engine: str) -> Any:
    """The engine's spec. For `mine`, any file that was edited since its last check is checked first."""
    from engines.adapters import runnable  # only now, since a check must set up Triton before anything imports it

    spec = runnable(engine)
    prepare_mine([spec])
    return spec


def _check_in_child(name: str, source: bytes) -> tuple[str, str | None]:
    """What the part printed, and what is wrong with it, if anything."""
    endless = "look for a loop that never ends"
    with Child("its process", __file__, name, source, advice="look for an index past the end of an array") as child:
        try:
            if broken := child.receive(10 * CHECK_TIMEOUT_S)["error"]:  # the clock starts once the imports are done
                return "", f"it cannot be checked on this machine ({broken})"
            deadline = time.monotonic() + CHECK_TIMEOUT_S
            while (answer := child.poll(0.05)) is None:
                if time.monotonic() > deadline:
                    return "", f"it was stopped after {CHECK_TIMEOUT_S} s, so {endless}"
                with contextlib.suppress(psutil.Error):
                    if psutil.Process(child.process.pid).memory_info().rss > CHECK_MEMORY_BYTES:
                        return "", f"it was stopped as it filled the memory, so {endless}"
        except CourseError as error:
            return "", first_line(error)
    return answer


def main(channel: Channel, name: str, source: bytes) -> None:
    """The child's side. Kernels run in Triton's interpreter, and Numba turns a stray index into an error."""
    os.environ |= {"TRITON_INTERPRET": "1", "NUMBA_BOUNDSCHECK": "1"}
    try:
        exercise = part_exercise(name)
    except CourseError as error:
        channel.send({"error": first_line(error)})
        return
    channel.send({"error": None})
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            fault = exercise.fault(load_part(PARTS[name], source))
        except Exception as error:
            line = files.line_that_raised(error)
            fault = f"running the file raised {type(error).__name__}: {first_line(error)}" + f", at {line}" * bool(line)
    printed = output.getvalue()[:MOST_PRINTED].rstrip()
    channel.send((printed and printed + "\n", fault))
