"""Replay: a function's Python runs once, on fake tensors, and later calls only allocate and launch.

cache.py has the decorator. arguments.py makes the fake arguments and the checks that later ones must pass,
recording.py and launches.py write down what the function does with them, and script.py turns that into Python.
"""

from moedist.runtime.replay.cache import recorded

__all__ = ["recorded"]
