"""The trainer's entry point."""

import importlib.util
import os
import sys
import time
from typing import Any, cast

import hydra
from omegaconf import DictConfig, OmegaConf

from moedist.train.data import load_corpus
from moedist.train.loop import train
from moedist.train.ranks import join, leave
from moedist.train.settings import Settings

# An installed project has configs/ inside the package. A bare checkout has it beside the package.
CONFIGS = "pkg://moedist.configs" if importlib.util.find_spec("moedist.configs") else "../../configs"


@hydra.main(version_base="1.3", config_path=CONFIGS, config_name="train")
def main(config: DictConfig) -> None:
    try:
        settings = Settings.from_dict(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)))
        settings.check_ranks(int(os.environ.get("WORLD_SIZE", 1)))
        corpus = load_corpus(settings.data)
        ranks = join(settings.parallel)
    except ValueError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(30)  # the first rank reports it, and torchrun then stops this one
        sys.exit(f"moedist.train: {error}")
    train(settings, corpus, ranks)


if __name__ == "__main__":
    main()
    leave()
