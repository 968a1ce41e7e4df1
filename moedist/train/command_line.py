"""From the arguments as typed to those that Hydra gets.

Hydra names no nearest key, knows a preset in one spelling only, and cannot parse many paths unless they are quoted.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException

from moedist.train.checkpoints.checkpoint import FOLDER as CHECKPOINTS
from moedist.train.checkpoints.resume import check_resumable
from moedist.train.settings.auto import OWN_LOSS
from moedist.train.settings.presets import NOT_SWEPT, PRESETS, preset
from moedist.train.settings.schema import (
    FREE,
    KEYS,
    OWN,
    VERBATIM,
    check_key,
    defaults,
    field_of,
    meaning,
    model_of,
    nest,
)
from moedist.train.settings.settings_file import NAME, read_values

FOLDERS = {"hydra.run.dir", "hydra.sweep.dir"}


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _bare(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _sweep(group: str, value: str) -> str:
    """Add the group's NOT_SWEPT presets to what a glob excludes. Any other sweep stays as it is."""
    with contextlib.suppress(HydraException, TypeError):  # Hydra reports it when it parses the value again
        if isinstance(sweep := OverridesParser.create().parse_override(f"{group}={value}").value(), Glob):
            # Hydra takes a quoted pattern such as '[st]*' only outside a list, so excluded ones are spelled out.
            include = repr(sweep.include[0]) if len(sweep.include) == 1 else f"[{','.join(sweep.include)}]"
            plain = [pattern for pattern in sweep.exclude if "[" not in pattern]
            exclude = [*plain, *Glob(sweep.exclude).filter(PRESETS[group]), *NOT_SWEPT.get(group, [])]
            return f"glob({include},[{','.join(exclude)}])"
    return value


def _tidy(override: str, model: Any, sweeping: bool, own_configs: bool) -> str:
    """Check one override and respell it for Hydra. With `own_configs`, unknown groups or presets may be the user's."""
    typed, _, value = override.partition("=")
    key = typed.lstrip("+")
    if key in PRESETS and "(" in value:
        return f"{typed}={_sweep(key, value)}"
    if key in PRESETS:
        return f"{key}={','.join(preset(key, _bare(name.strip()), not own_configs) for name in value.split(','))}"
    if field_of(key) in KEYS:
        check_key(key, model)
        typed = f"++{key}" if field_of(key) in FREE else key
    elif not (own_configs or key.startswith(("~", "hydra.", "hydra/"))):
        check_key(key)
    if key in VERBATIM | FOLDERS and not value.startswith(("'", '"')):
        value = os.path.expanduser(value) if key in FOLDERS else value
        if not (value.startswith("[") and value.endswith("]")):
            value = ",".join(map(_quoted, value.split(",") if sweeping and key in KEYS else [value]))
        elif value != "[]" and not {"'", '"', "["} & set(value[1:]):
            value = f"[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
    return override if key.startswith("~") else f"{typed}={value}"


def _resumed(layers: Sequence[dict[str, Any]]) -> Path | None:
    """Return the folder that the last `resume` among the layers names, if any."""
    named = [None, *(meaning("resume", layer["resume"]) for layer in layers if "resume" in layer)][-1]
    if named is None:
        return None
    check_resumable(folder := Path(named).expanduser())
    if not (named and (folder / NAME).is_file()):
        raise ValueError(f"resume={named} has no {NAME}; name a run's directory or a checkpoint")
    return folder


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Rewrite the arguments for Hydra, and register the schema and any file that `config=` or `resume=` names."""
    overrides = [each for each in arguments if not each.startswith("-") and ("=" in each or each.startswith("~"))]
    flags = [each for each in arguments if each not in overrides]
    typed = {key.lstrip("+"): _bare(value) for key, _, value in (each.partition("=") for each in overrides)}
    paths = [_bare(each.removeprefix("config=")) for each in overrides if each.startswith("config=")]
    files = [read_values(Path(path).expanduser()) for path in paths]
    overrides = [each for each in overrides if not each.startswith("config=")]
    if folder := _resumed([*files, typed]):
        files.insert(0, read_values(folder / NAME))
        if (folder / CHECKPOINTS).is_dir() and "hydra.run.dir" not in typed:
            overrides.append(f"hydra.run.dir={_quoted(str(folder))}")

    given: list[tuple[str, Any]] = []
    for layer in (*files, typed):
        for group in sorted(PRESETS.keys() & layer & {key.partition(".")[0] for key, _ in given}):
            print(f"the preset given for {group} replaces what an earlier file has of that group")
            given = [(key, value) for key, value in given if key.partition(".")[0] != group]
            given = [(key, value) for key, value in given if (group, key) != ("balance", OWN_LOSS)]
        given += [] if layer is typed else layer.items()
    presets, values = {key: name for key, name in given if key in PRESETS}, [p for p in given if p[0] not in PRESETS]

    chosen = preset("model", (presets | typed).get("model", ""), strict=False)
    model = model_of([*dict(values), *typed], chosen if chosen in PRESETS["model"] else None)
    if not chosen and model is not OWN:
        presets["model"] = model.preset
    for key, _ in values:
        check_key(key, model)

    ConfigStore.instance().store("schema", nest(defaults(model).items()))
    first = [f"{group}={name}" for group, name in presets.items()]
    if files:  # Hydra merges an added group after the presets, and before the overrides
        ConfigStore.instance().store("given", nest(values), group="settings_file", package="_global_")
        first.append("+settings_file=given")
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    own_configs = any(flag.startswith(("--config-", "-cd", "-cp", "-cn")) for flag in flags)
    return [*first, *(_tidy(each, model, sweeping, own_configs) for each in overrides), *flags]
