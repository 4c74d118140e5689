"""Noticing a SIGTERM that the main thread does not get to.

Python runs a handler only between the main thread's bytecodes, so never while that hangs in a collective.
The watchdog needs the signals' wake-up descriptor and the GIL. So it does not act under an event loop that handles
signals, nor during a call that holds the GIL.
"""

import _thread
import functools
import os
import signal
import threading
from collections.abc import Callable

# Long enough for a backward pass to end, and well within the 30 s that Slurm, Kubernetes and torchrun allow.
GRACE_S = 10.0


class Watchdog:
    """Calls `overdue`, on a thread of its own, if `stand_down` has not been called `GRACE_S` after a SIGTERM."""

    def __init__(self, overdue: Callable[[], None]) -> None:
        self._overdue = overdue
        self._stood_down = threading.Event()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        taken = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if taken != -1:  # an event loop gets its signals this way, and there is only one such descriptor
            signal.set_wakeup_fd(taken)
        self._listening = taken == -1
        signals = iter(functools.partial(os.read, self._reader, 1), None)
        # The thread waits in builtins alone: a Python frame would lie across the whole of a trace with stacks.
        _thread.start_new_thread(all, (map(self._on_signal, signals),))

    def stand_down(self) -> None:
        self._stood_down.set()

    def close(self) -> None:
        """Give the wake-up descriptor back, and let the thread end."""
        current = signal.set_wakeup_fd(-1)
        if current != self._writer:
            signal.set_wakeup_fd(current)
            if self._listening:
                return  # the job has taken it over and may put ours back later, so ours must stay open
        os.close(self._writer)

    def _on_signal(self, number: bytes) -> bool:
        """Returns whether to go on listening."""
        if not number:
            os.close(self._reader)
        elif number[0] == signal.SIGTERM and not self._stood_down.wait(GRACE_S):
            self._overdue()
        return bool(number)
