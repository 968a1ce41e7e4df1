"""The choices of each Hydra group: the files of configs/."""

from moedist.runtime.disk import shipped_folder
from moedist.train.schema import FALSE, NULL, nearest, spelling

CONFIGS = shipped_folder("configs")
PRESETS = {
    group: sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))
    for group in sorted({path.parent.name for path in CONFIGS.glob("*/*.yaml")})
}


def find_preset(group: str, typed: str) -> str | None:
    wanted = "none" if spelling(typed) in NULL + FALSE else spelling(typed)
    return next((name for name in PRESETS[group] if spelling(name) == wanted), None)


def preset(group: str, typed: str) -> str:
    if (name := find_preset(group, typed)) is None:
        names = " or ".join(nearest(typed, PRESETS[group]) or PRESETS[group])
        raise ValueError(f"{group} has no preset {typed!r}; use {names}, or set {group}.KEY=VALUE")
    return name
