"""How threads share a step: work stealing.

All threads run the same code, which is a series of phases, each made of independent tasks. A phase ends when its tasks
are done, and not when every thread has arrived. So if another program takes a core, the other threads do its share.
"""

import sys

import numba
import numpy as np
from numba import types

from engines.mini.cpu.compiling import kernel, share_threads
from engines.mini.cpu.vectors import atomic_add, atomic_read

# A thread's row of the board begins with what only it uses. After that, on other cache lines, comes a count for each
# phase of the tasks that have been taken from its share. The board's last row counts the tasks that are done.
TASK, PHASE, TAKEN, SHARES_EMPTIED = range(4)
COUNTS = 16
SPINS = 200_000  # about 0.1 ms; a longer wait suggests that the thread with the last task has lost its core
# Both give the core away for a moment. Windows counts in milliseconds, and the others in microseconds.
SLEEP_FUNCTION, SLEEP_TIME = ("Sleep", 0) if sys.platform == "win32" else ("usleep", 50)
sleep = types.ExternalFunction(SLEEP_FUNCTION, types.void(types.uint32))


@numba.njit
def new_board(threads: int, phases: int) -> np.ndarray:
    return np.zeros((threads + 1, phases + 2 * COUNTS), np.int64)


@kernel
def take_task(board: np.ndarray, thread: int, tasks: int) -> bool:
    """Put a task's number in board[thread, TASK]. If none is left, wait until all are done, and end the phase."""
    own = board[thread]
    done = board[-1]
    threads = len(board) - 1
    count = COUNTS + own[PHASE]
    while own[SHARES_EMPTIED] < threads:  # its own share comes first, so that it reads memory from front to back
        owner = (thread + own[SHARES_EMPTIED]) % threads
        first = tasks * owner // threads
        share = tasks * (owner + 1) // threads - first
        if share and atomic_read(board[owner], count) < share:
            taken = atomic_add(board[owner], count, 1)
            if taken < share:
                own[TAKEN] += 1
                own[TASK] = first + taken
                return True
        own[SHARES_EMPTIED] += 1
    if own[TAKEN]:
        atomic_add(done, count, own[TAKEN])
    spins = 0
    while atomic_read(done, count) < tasks:
        spins += 1
        if spins > SPINS:  # the system can then move the thread that we are waiting for to this core
            sleep(SLEEP_TIME)
    own[PHASE] += 1
    own[TAKEN] = 0
    own[SHARES_EMPTIED] = 0
    return False


class ThreadCount:
    """A thread that loses its core in the middle of a task holds up the rest, so on a busy machine fewer are faster.

    When the threads get too little CPU time, this uses fewer for a while, and for twice as long each time that recurs.
    """

    WINDOW = 0.1  # seconds of steps that are judged together
    ENOUGH = 0.8  # of a core for each thread
    SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 3.2  # seconds

    def __init__(self) -> None:
        self.limit = sys.maxsize
        self.pause_ends = 0.0
        self.next_pause = self.SHORTEST_PAUSE
        self._start_window()

    def _start_window(self) -> None:
        self.seconds = 0.0
        self.cpu_seconds = 0.0  # for each thread

    def choose(self, now: float) -> int:
        if self.limit < sys.maxsize and now >= self.pause_ends:
            self.limit = sys.maxsize
            self._start_window()
        return share_threads(self.limit)

    def record(self, threads: int, now: float, seconds: float, cpu_seconds: float) -> None:
        """Learn from a step that has just ended."""
        if threads == 1:
            return
        self.seconds += seconds
        self.cpu_seconds += cpu_seconds / threads
        if self.seconds < self.WINDOW:
            return
        share = self.cpu_seconds / self.seconds
        if share < self.ENOUGH:
            self.limit = max(1, min(threads - 1, round(threads * share)))
            self.pause_ends = now + self.next_pause
            self.next_pause = min(2 * self.next_pause, self.LONGEST_PAUSE)
        elif self.limit == sys.maxsize:
            self.next_pause = self.SHORTEST_PAUSE
        self._start_window()
