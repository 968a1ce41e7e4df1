"""From the arguments as typed to those that Hydra gets.

Hydra names no nearest key, knows a preset in one spelling only, and cannot parse many paths unless they are quoted.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString

from moedist.train import settings_file
from moedist.train.checkpoint import FOLDER as CHECKPOINTS
from moedist.train.presets import PRESETS, find_preset, preset
from moedist.train.resume import check_resumable
from moedist.train.schema import KEYS, MODELS, OWN, check_key, check_model, defaults, is_free, meaning, model_of, nest

VERBATIM = {key for key, each in KEYS.items() if each.verbatim} | {"hydra.run.dir", "hydra.sweep.dir"}


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _bare(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _tidy(override: str, sweeping: bool, own_configs: bool) -> str:
    """Check one override and respell it for Hydra. With `own_configs`, unknown groups or presets may be the user's."""
    typed, _, value = override.partition("=")
    key = typed.lstrip("+~")
    if typed.startswith("~"):
        return override
    if key in PRESETS and "(" not in value:  # a sweep such as glob(*) is Hydra's
        names = [_bare(name.strip()) for name in value.split(",")]
        found = [find_preset(key, name) or name if own_configs else preset(key, name) for name in names]
        return f"{key}={','.join(found)}"
    if key not in PRESETS and not key.startswith(("hydra.", "hydra/")) and not own_configs:
        check_key(key)
    if key in VERBATIM - KEYS.keys():
        value = os.path.expanduser(value)
    if key in VERBATIM and not value.startswith(("'", '"')):
        if value.startswith("[") and value.endswith("]"):
            plain = value != "[]" and not {"'", '"', "["} & set(value[1:])
            value = f"[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]" if plain else value
        else:
            value = ",".join(map(_quoted, value.split(",") if sweeping and key in KEYS else [value]))
    if is_free(key) or key in KEYS.keys() - MODELS[OWN].keys():
        return f"++{key}={value}"
    return f"{key if key in KEYS else typed}={value}"


def _without_groups(values: dict[str, Any], later: Collection[str]) -> dict[str, Any]:
    """Drop from `values` each group for which a preset is chosen `later`, since that replaces the whole group."""
    replaced = PRESETS.keys() & later & {key.partition(".")[0] for key in values}
    for group in sorted(replaced):
        print(f"the preset given for {group} replaces what an earlier file has of that group")
    return {key: value for key, value in values.items() if key.partition(".")[0] not in replaced}


def _layered(files: Iterable[Path]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for later in map(settings_file.read_values, files):
        values = _without_groups(values, later) | later
    return values


def _as_overrides(values: dict[str, Any]) -> list[str]:
    """Turn a settings file's values into overrides that apply after the presets and before the command line."""
    keys = {key: value for key, value in values.items() if key not in PRESETS}
    ConfigStore.instance().store("given", nest(keys), group="settings_file", package="_global_")
    return [f"{group}={name}" for group, name in values.items() if group in PRESETS] + ["+settings_file=given"]


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Rewrite the arguments for Hydra, and register the schema and any file that `config=` or `resume=` names."""
    overrides = [each for each in arguments if not each.startswith("-") and ("=" in each or each.startswith("~"))]
    flags = [each for each in arguments if each not in overrides]
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    own_configs = any(flag.startswith(("--config-", "-cd", "-cp", "-cn")) for flag in flags)
    typed = {key.lstrip("+"): _bare(value) for key, _, value in (each.partition("=") for each in overrides)}
    overrides = [_tidy(each, sweeping, own_configs) for each in overrides if not each.startswith("config=")]

    files = [Path(_bare(each.partition("=")[2])).expanduser() for each in arguments if each.startswith("config=")]
    named = [values["resume"] for values in (*map(settings_file.read_values, files), typed) if "resume" in values]
    if named and (resume := meaning("resume", named[-1])) is not None:
        folder = Path(resume).expanduser()
        check_resumable(folder)
        if not resume or not (folder / settings_file.NAME).is_file():
            raise ValueError(f"resume={resume} has no {settings_file.NAME}; name a run's directory or a checkpoint")
        files.insert(0, folder / settings_file.NAME)
        if (folder / CHECKPOINTS).is_dir() and "hydra.run.dir" not in typed:
            overrides.append(f"hydra.run.dir={_quoted(str(folder))}")
    values = _without_groups(_layered(files), typed)
    chosen = (values | typed).get("model")
    model = model_of(values | typed)
    if chosen is None and model is not OWN:
        overrides.insert(0, f"model={model.preset}")
    elif name := chosen and find_preset("model", chosen):
        model = next((each for each in MODELS if getattr(each, "preset", None) == name), OWN)
    check_model(values | typed, model)
    ConfigStore.instance().store("schema", nest(dict.fromkeys(MODELS[model], "???") | defaults(model)))
    return [*(_as_overrides(values) if files else []), *overrides, *flags]
