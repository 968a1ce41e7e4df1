"""The ways in which a run ends early on all ranks at once, and the signals that ask for that."""

import contextlib
import signal
from collections.abc import Iterator


class Stop(BaseException):
    """Raised on all ranks, with a message for the user. It is no `Exception`, so that Hydra lets it through."""


class Diverged(Stop):
    pass


class Interrupted(Stop):
    def __init__(self, message: str, number: int):
        super().__init__(message)
        self.status = 128 + number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """In this block SIGTERM, SIGHUP and SIGINT are only added to the list. A second SIGINT ends the process.

    A second SIGTERM does not, since a scheduler may send one to a rank and another through torchrun.
    """
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = signal.SIGTERM, signal.SIGINT, *(() if under_nohup else (signal.SIGHUP,))
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        if not received:  # otherwise the process is on its way out, and a later signal must not cut that short
            for number, handler in earlier.items():
                signal.signal(number, handler)
