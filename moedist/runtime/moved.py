"""Released import paths of modules that have moved. Programs import from them, and pickles name them."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "moedist.balance": "moedist.model.balance",
    "moedist.experts.foreign": "moedist.hf.registry",
    "moedist.freezing": "moedist.model.freezing",
    "moedist.frozen": "moedist.w4a16",
    "moedist.frozen.linear": "moedist.w4a16.linear",
    "moedist.frozen.weight": "moedist.w4a16.weight",
    "moedist.hf.names": "moedist.hf.checkpoint.names",
    "moedist.hf.staging": "moedist.hf.checkpoint.staging",
    "moedist.parallel.checkpoint": "moedist.parallel.training_state",
    "moedist.replay": "moedist.model.replay",
    "moedist.reuse": "moedist.model.reuse",
    "moedist.router.balancer": "moedist.router.balance.balancer",
    "moedist.router.tape": "moedist.router.replay.tape",
    "moedist.switch": "moedist.model.switch",
    "moedist.train.checkpoint": "moedist.train.checkpoints.checkpoint",
    "moedist.train.compare": "moedist.train.watching.compare",
    "moedist.train.metrics": "moedist.train.watching.metrics",
    "moedist.train.presets": "moedist.train.settings.presets",
    "moedist.train.report": "moedist.train.watching.report",
    "moedist.train.resume": "moedist.train.checkpoints.resume",
    "moedist.train.schema": "moedist.train.settings.schema",
    "moedist.train.settings_file": "moedist.train.settings.settings_file",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """On `sys.meta_path`, it makes an import of an old path give the module at the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
