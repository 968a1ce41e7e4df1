"""Patterns with which a quantization config tells an engine which modules are quantized.

Engines match them against their own modules, whose names are not the checkpoint's. They fuse projections, and they drop
or reorder what stands before the list of layers: `model.layers.0` may be `layers.0` or `language_model.model.layers.0`.
So a pattern starts at that list, and names whole subtrees where it can.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from moedist.hf.checkpoint.names import USUAL_KINDS, Linears, paths_to

IN_A_LIST = re.compile(r"(?P<list>.*?(?P<last>\w+))\.(?P<number>\d+)\.(?P<rest>.*)")


def regex_for(linears: Collection[Linears], modules: Collection[str]) -> str:
    """Match these experts' linear layers from the start of a name, and no other of the checkpoint's `modules`."""
    # Engines may ask for the usual names, whatever those in the files are.
    kinds = "|".join(dict.fromkeys([*USUAL_KINDS, *(kind for each in linears for kind in each.kinds)]))
    lists = {match["list"]: match["last"] for match in map(IN_A_LIST.fullmatch, modules) if match}
    numbers: dict[tuple[str, str], list[str]] = {}
    prefixes = []
    for each in linears:
        if match := IN_A_LIST.fullmatch(each.prefix):
            numbers.setdefault((match["list"], match["rest"]), []).append(match["number"])
        else:
            prefixes.append(re.escape(each.prefix))
    for (own, rest), some in numbers.items():
        last = own.rpartition(".")[2]
        others = "".join(rf"(?!{re.escape(name)}\.)" for name in sorted(lists) if lists[name] == last and name != own)
        prefixes.append(rf"{others}(?:.*\.)?{last}\.(?:{'|'.join(some)})\.{re.escape(rest)}")
    return rf"(?:{'|'.join(prefixes)})\.\d+\.(?:{kinds})$"


def wildcards_for_others(linears: Collection[Linears], modules: Collection[str]) -> list[str]:
    """Match all of the checkpoint's `modules` but these experts, as the largest subtrees that hold none of them."""
    quantized = {each.prefix for each in linears}
    above = {path for prefix in quantized for path in paths_to(prefix)}
    patterns = set()
    for module in modules:
        paths = paths_to(module)
        if quantized.isdisjoint(paths) and (root := next((path for path in paths if path not in above), None)):
            whole = root if root == module else f"{root}.*"
            match = IN_A_LIST.fullmatch(whole)
            start = match.start("last") if match else root.rfind(".") + 1
            loose = f"*{whole[start:]}" if start else whole
            clashes = any(fnmatchcase(name, loose) for prefix in quantized for name in (prefix, f"{prefix}.0.up_proj"))
            patterns.add(whole if clashes else loose)
    return sorted(patterns)
