"""Settings as a YAML file: one that a user typed, or the one that a run leaves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from moedist.train.data.text import pieces
from moedist.train.presets import PRESETS, preset
from moedist.train.schema import GROUPS, KEYS, build, is_free, meaning, nest, values_of
from moedist.train.settings import Settings

NAME = "settings.yaml"


def _entries(node: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node]]:
    for name, value in node.value:
        key = f"{prefix}{name.value}"
        if isinstance(value, yaml.MappingNode) and key not in KEYS and not is_free(key):
            yield from _entries(value, f"{key}.")
        elif key not in GROUPS or value.value != "":  # skips a group whose keys are all commented out
            yield key, value


def _text(node: yaml.Node) -> Any:
    """Read scalars as text, since the key's type says what they mean. YAML would read `010` as 8 and `no` as false."""
    if isinstance(node, yaml.MappingNode):
        raise ValueError("a value is a mapping; it must be a single value or a list")
    if isinstance(node, yaml.SequenceNode):
        return [_text(item) for item in node.value]
    return node.value if node.value or getattr(node, "style", None) else None


def _free(node: yaml.Node) -> Any:
    """Read free arguments, which have no declared types, as OmegaConf reads YAML."""
    text = yaml.serialize(yaml.SequenceNode("tag:yaml.org,2002:seq", [node]))
    return cast(list[Any], OmegaConf.to_container(OmegaConf.create(text)))[0]


def read_values(path: Path) -> dict[str, Any]:
    """Read a settings file into a dict of values by dotted key, and of presets by group."""
    try:
        root = yaml.compose("".join(pieces(path)), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{path}, line {mark.line + 1 if mark else 1}: {getattr(error, 'problem', error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line 1: no settings; write lines such as 'steps: 100'")
    values: dict[str, Any] = {}
    for key, node in _entries(root, ""):
        try:
            if key in values:
                raise ValueError(f"{key} is given twice; write a preset as 'model: small', its keys as 'model.KEY: …'")
            if key.startswith("hydra."):
                raise ValueError(f"{key} is Hydra's own; give it on the command line")
            value = _free(node) if is_free(key) else _text(node)
            values[key] = preset(key, str(value)) if key in PRESETS else meaning(key, value)
        except ValueError as error:
            raise ValueError(f"{path}, line {node.start_mark.line + 1}: {error}") from None
    return values


def read_settings(folder: Path) -> Settings:
    """Read the settings that a run or a checkpoint has left in its folder."""
    values = read_values(folder / NAME)
    try:
        return build(values)
    except ValueError as error:
        raise ValueError(f"{folder / NAME} is not a run's: {error}") from None


def as_yaml(settings: Settings) -> str:
    """Write every key as YAML except `resume`, which says how a run began and not what it is."""
    values = {key: value for key, value in values_of(settings).items() if key != "resume"}
    return OmegaConf.to_yaml(nest(values))
