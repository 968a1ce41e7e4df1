"""The progress bar, and printing around it."""

import os
import sys
import threading
from collections.abc import Generator

from tqdm import tqdm

# tqdm's own lock holds a semaphore, which is reported as leaked when a rank exits without Python's cleanup.
tqdm.set_lock(threading.RLock())


def say(message: str) -> None:
    """Print plain lines to standard output, above the bar if there is one."""
    with tqdm.external_write_mode():
        print(message, flush=True)


def with_progress_bar(steps: range, shown: bool) -> Generator[int, None, None]:
    """Yield the steps, with a bar on standard error if it is `shown` and that is a terminal.

    The bar opens after the first step, which compiles. The time left follows the mean of all steps since, so that
    validation and saving count at their true share.
    """
    shown = shown and sys.stderr.isatty()
    sized = shown and all(os.get_terminal_size(sys.stderr.fileno()))  # tqdm draws nothing on one that reports 0 × 0
    yield steps[0]
    yield from tqdm(
        steps[1:],
        initial=steps[0],
        total=steps[-1],
        disable=not shown,
        leave=False,
        smoothing=0,
        miniters=1,
        dynamic_ncols=sized,
        ncols=79,
        nrows=24,
        bar_format="step {n}/{total} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left",
    )
