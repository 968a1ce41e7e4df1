"""`python -m moedist`: what this machine has, and what will run on it."""

import argparse
import importlib
import platform
import signal
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import moedist
from moedist import nvrtc
from moedist.paths import paths_on

ABSENT = "not installed"
LABEL_WIDTH = 26


def version_of(module: str) -> str:
    """By importing it, since a distribution may have another name, as ROCm's Triton does, or be broken."""
    try:
        return importlib.import_module(module).__version__
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):  # and not something that it needs
            return ABSENT
        raise


def dotted(numbers: Iterable[object]) -> str:
    return ".".join(map(str, numbers))


def nvrtc_version() -> str:
    if version_of("cuda.bindings") == ABSENT:
        return ABSENT
    return dotted(nvrtc.bindings().nvrtc.nvrtcVersion()[1:])


def libraries() -> dict[str, Callable[[], str]]:
    return {
        "Python": platform.python_version,
        "torch": partial(version_of, "torch"),
        "HIP" if torch.version.hip else "CUDA": lambda: torch.version.hip or torch.version.cuda or ABSENT,
        "Triton": partial(version_of, "triton"),
        "NCCL": lambda: dotted(torch.cuda.nccl.version()) if dist.is_nccl_available() else ABSENT,
        "cuda-bindings": partial(version_of, "cuda.bindings"),
        "NVRTC": nvrtc_version,
        "transformers": partial(version_of, "transformers"),
        "Hydra": partial(version_of, "hydra"),
    }


def card_name(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    kind = card.gcnArchName if torch.version.hip else f"compute capability {card.major}.{card.minor}"
    return f"{card.name}, {kind}, {card.total_memory / 2**30:.0f} GiB"


def devices() -> dict[str, torch.device]:
    """One device of each kind of card, by its heading, or else the CPU."""
    cpu = torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this torch is built for CPUs only"
        return {f"cpu: {reason}": cpu}
    cards: dict[str, list[int]] = {}
    try:
        for index in range(torch.cuda.device_count()):
            cards.setdefault(card_name(index), []).append(index)
    except Exception as error:  # torch's errors at start-up have no common class
        return {f"cpu: torch cannot start the GPU: {error}": cpu}
    return {
        f"cuda:{','.join(map(str, alike))}: {name}": torch.device("cuda", alike[0]) for name, alike in cards.items()
    }


def show(heading: str, rows: Mapping[str, Callable[[], str]]) -> None:
    print(heading)
    for label, find in rows.items():
        try:
            answer = find()
        except Exception as error:  # a broken machine is what this is run on, so the other rows must still come
            answer = f"cannot run: {type(error).__name__}: {error}"
        print(f"  {label}".ljust(LABEL_WIDTH) + textwrap.indent(answer, " " * LABEL_WIDTH).strip(), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m moedist",
        description="Print the library versions, the cards, and the path that each op takes on them by default.",
        epilog="To train a model: torchrun --nproc-per-node N -m moedist.train",
    )
    parser.add_argument("--version", action="version", version=f"moedist {moedist.__version__}")
    parser.parse_args(arguments)
    show(f"moedist {moedist.__version__} in {Path(moedist.__file__).parent}", libraries())
    for heading, device in devices().items():
        show(f"\n{heading}", paths_on(device))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` brings no traceback
    main()
