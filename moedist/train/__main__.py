"""The trainer's entry point. The first rank alone reads the command line, and hands each run to the others."""

import argparse
import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from moedist.train.channel import Channel
from moedist.train.command_line import for_hydra
from moedist.train.loop import train
from moedist.train.ranks import join, leave
from moedist.train.settings.auto import Chooser
from moedist.train.settings.presets import CONFIGS
from moedist.train.stops import Diverged, Interrupted, Stop


class Crash(BaseException):
    """An error that may be this rank's alone. Hydra would go on to a sweep's next run after an `Exception`."""


def _help_as_text() -> contextlib.AbstractContextManager[Any]:
    """Hydra 1.3 gives one of its flags a lazy object for a help, which argparse refuses from Python 3.14 on."""
    add = argparse.ArgumentParser.add_argument

    def add_argument(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if "--shell-completion" in names:
            options["help"] = str(options["help"]).replace("%", "%%")
        return add(parser, *names, **options)

    return mock.patch.object(argparse.ArgumentParser, "add_argument", add_argument)


def lead(channel: Channel) -> int:
    """On the first rank, start each of Hydra's runs, and return the exit status. Divergence does not end a sweep."""
    failures, chooser = [], Chooser()

    @hydra.main(version_base="1.3", config_path=str(CONFIGS), config_name="train")
    def run(config: DictConfig) -> float:
        folder = Path(HydraConfig.get().runtime.output_dir)
        try:
            settings = chooser.settings(config, folder, HydraConfig.get())
            settings.check_ranks(channel.count)
        except ValueError as error:
            raise Stop(str(error)) from None
        channel.post((settings, folder))
        try:
            return train(settings, folder, join(settings.parallel, channel.store))
        except Diverged as error:
            print(f"moedist.train: {error}", file=sys.stderr, flush=True)
            failures.append(error)
            return float("inf")
        except Exception as error:
            traceback.print_exception(error)
            raise Crash from None

    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
        with _help_as_text():
            run()
    except SystemExit as end:  # Hydra has printed its help, or its error
        return end.code if isinstance(end.code, int) else 1
    except (Stop, ValueError) as error:
        print(f"moedist.train: {error}", file=sys.stderr, flush=True)
        return error.status if isinstance(error, Interrupted) else 1
    except Crash:
        sys.exit(1)
    return 1 if failures else 0


def follow(channel: Channel) -> int:
    """On the other ranks, train each run that the first posts. A `Stop` is left for the first rank to report."""
    while job := channel.receive():
        settings, folder = job
        with contextlib.suppress(Stop):
            train(settings, folder, join(settings.parallel, channel.store))
    return 0


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before the first step there is nothing to save, or to trace back
    channel = Channel()
    if channel.rank:
        status = follow(channel)
    else:
        status = lead(channel)
        channel.post(None)
    leave()
    channel.close()
    if channel.count > 1:  # a gloo thread that frees a tensor while Python shuts down aborts the process
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    main()
