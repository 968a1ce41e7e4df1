"""Settings as a YAML file: one that a user typed, or the one that a run leaves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from moedist.train.data.text import pieces
from moedist.train.settings.presets import PRESETS, preset
from moedist.train.settings.run import Settings
from moedist.train.settings.schema import FREE, GROUPS, KEYS, build, check_key, field_of, meaning, tree_of

NAME = "settings.yaml"


def _entries(node: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node]]:
    for name, value in node.value:
        key = f"{prefix}{name.value}"
        if isinstance(value, yaml.MappingNode) and field_of(key) not in KEYS:
            yield from _entries(value, f"{key}.")
        elif key not in GROUPS or value.value != "":  # skips a group whose keys are all commented out
            yield key, value


def _value(key: str, node: yaml.Node) -> Any:
    if key.startswith("hydra."):
        raise ValueError(f"{key} is Hydra's own; give it on the command line")
    if field_of(key) in FREE:  # free arguments have no declared types, so they get OmegaConf's
        listed = OmegaConf.create(yaml.serialize(yaml.SequenceNode("tag:yaml.org,2002:seq", [node])))
        (value,) = cast(list[Any], OmegaConf.to_container(listed))
        return meaning(key, value) if key in FREE else value
    if isinstance(node, yaml.MappingNode):
        raise ValueError("a value is a mapping; it must be a single value or a list")
    # Scalars stay text until the key's type says what they mean. YAML would read `010` as 8, and `no` as false.
    text = None if node.value == "" and not node.style else yaml.BaseLoader("").construct_object(node)
    if key in PRESETS:
        return preset(key, str(text))
    check_key(key)
    return meaning(key, text)


def _problem(error: Exception) -> str:
    """Give the message without PyYAML's lines on where it is."""
    return getattr(error, "problem", None) or str(error).partition("\n")[0]


def read_values(path: Path) -> dict[str, Any]:
    """Read a settings file into a dict of values by dotted key, and of presets by group. Errors name the line."""
    try:
        root = yaml.compose("".join(pieces(path, advice="save it as UTF-8")), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        advice = "; each line up to there must be like 'KEY: VALUE', with plain spaces and no tabs" if mark else ""
        raise ValueError(f"{path}, line {mark.line + 1 if mark else 1}: {_problem(error)}{advice}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line 1: no settings; write lines such as 'steps: 100'")
    values: dict[str, Any] = {}
    for key, node in _entries(root, ""):
        try:
            if key in values:
                raise ValueError(f"{key} is given twice; write a preset as 'model: small', its keys as 'model.KEY: …'")
            values[key] = _value(key, node)
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"{path}, line {node.start_mark.line + 1}: {_problem(error)}") from None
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
    return OmegaConf.to_yaml({key: value for key, value in tree_of(settings).items() if key != "resume"})
