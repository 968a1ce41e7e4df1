"""The choices of each Hydra group: the files of configs/."""

from moedist.runtime.disk import shipped_folder
from moedist.train.settings.schema import FALSE, NULL, nearest, spelling

CONFIGS = shipped_folder("configs")
PRESETS = {each.parent.name: sorted(p.stem for p in each.parent.glob("*.yaml")) for each in CONFIGS.glob("*/*.yaml")}
# These need further keys, or stand for another preset, so a sweep over glob(*) leaves them out.
NOT_SWEPT = {"model": ["custom", "hf"], "balance": ["auto"]}


def preset(group: str, typed: str, strict: bool = True) -> str:
    """Return the preset that `typed` spells. An unknown one is refused if `strict`, and otherwise left as typed."""
    names = {spelling(name): name for name in PRESETS[group]}
    found = names.get("none" if spelling(typed) in NULL + FALSE else spelling(typed))
    if strict and not found:
        choices = " or ".join(nearest(typed, PRESETS[group]) or PRESETS[group])
        raise ValueError(f"{group} has no preset {typed!r}; use {choices}, or set {group}.KEY=VALUE")
    return found or typed
