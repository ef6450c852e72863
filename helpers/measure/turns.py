"""The order in which rivals are timed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Sample = TypeVar("Sample")


def take_turns(
    rivals: Sequence[tuple[str, Callable[[], Sample]]], rounds: int, say: Callable[[str], object]
) -> list[list[Sample]]:
    """Each rival's warm-up, then its `rounds` samples. The order flips every round, so a slow spell hits all alike."""
    samples: list[list[Sample]] = [[] for _ in rivals]
    for number in range(rounds + 1):
        for (name, run), own in list(zip(rivals, samples, strict=True))[:: -1 if number and number % 2 == 0 else 1]:
            say(f"Round {number} of {rounds}: {name}" if number else f"Warming up {name}")
            own.append(run())
    return samples
