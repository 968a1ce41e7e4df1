"""The public names and signatures as data, and the changes to them that would break a program.

    PYTHONPATH=RELEASED_CHECKOUT python tests/release/signatures.py > tests/release/COMMIT/signatures.json

Annotations are left out, since their text varies with the versions of Python and torch.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import json

import moedist

MODULES = ("moedist", "moedist.router", "moedist.quant", "moedist.gemm", "moedist.comm", "moedist.hf")
MODULES += ("moedist.parallel",)
# Members of public classes that the packages share among themselves. The docs do not name them.
INTERNAL = {
    "BalanceConfig": {"losses"},
    "ExchangeConfig": {"check"},
    "QTensor": {"number_format"},
    "Recipe": {"formats", "renamed"},
    "RouterConfig": {"check", "check_takes_bias", "group_limit", "normalizes"},
    "Routing": {"masked", "of_tokens"},
}


def default_text(value):
    """A config that has its own defaults is short, so that a new field of it changes nothing here."""
    if dataclasses.is_dataclass(value) and value == type(value)():
        return f"{type(value).__name__}()"
    return f"{type(value).__name__}.{value.name}" if isinstance(value, enum.Enum) else repr(value)


def parameters_of(function):
    """Each as "KIND name" or "KIND name=default"."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={default_text(each.default)}")
        for each in inspect.signature(function).parameters.values()
    ]


def public_fields(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field for field in fields if not field.name.startswith("_")]


def field_parameters(cls):
    for field in public_fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = "" if default is dataclasses.MISSING else f"={default_text(default)}"
        yield f"{'KEYWORD_ONLY' if field.kw_only else 'POSITIONAL_OR_KEYWORD'} {field.name}{value}"


def members_of(cls):
    """What the class and its bases in this project define. What it inherits from other libraries is theirs."""
    if issubclass(cls, enum.Enum):
        return {member.name: {"kind": f"value {member.value!r}"} for member in cls}
    ours, found = [base for base in reversed(cls.__mro__) if base.__module__.startswith("moedist")], {}
    for name, member in sorted({name: member for base in ours for name, member in vars(base).items()}.items()):
        if name.startswith("_") or name in INTERNAL.get(cls.__name__, ()):
            continue
        if isinstance(member, property | functools.cached_property):
            found[name] = {"kind": "property"}
        elif isinstance(member, classmethod | staticmethod):
            found[name] = {"kind": type(member).__name__, "parameters": parameters_of(member.__func__)}
        elif inspect.isfunction(member):
            found[name] = {"kind": "function", "parameters": parameters_of(member)}
    return found


def entries_of(name, value):
    if inspect.ismodule(value):
        return {name: {"kind": "module"}}
    if not inspect.isclass(value):
        return {name: {"kind": "function", "parameters": parameters_of(value)}}
    entry = {"kind": "class"}
    if dataclasses.is_dataclass(value):
        entry["parameters"] = list(field_parameters(value))
    elif getattr(value.__init__, "__module__", "").startswith("moedist"):
        entry["parameters"] = parameters_of(value.__init__)[1:]
    return {name: entry} | {f"{name}.{member}": found for member, found in members_of(value).items()}


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def describe():
    """Each name's kind and parameters. A public function or class also has the path at which it is defined."""
    layer = moedist.MoE(moedist.MoEConfig(32, 32, 4, 2))
    parts = [(f"moedist.MoE().{name}.forward", getattr(layer, name).forward) for name in ("experts", "gate")]
    found = {
        key: entry for name, value in (*public_objects(), *parts) for key, entry in entries_of(name, value).items()
    }
    for name, value in public_objects():
        if not inspect.ismodule(value):
            found[name]["module"] = value.__module__
    return found


def breaks(released, now):
    """Why a program that was written against `released` could fail with `now`. Both are as from `describe`."""
    for name, then in released.items():
        if name not in now or now[name]["kind"] != then["kind"]:
            yield f"{name} is no longer a {then['kind']}"
        elif "parameters" in then:
            yield from (f"{name}: {why}" for why in _call_breaks(then["parameters"], now[name].get("parameters", [])))


def _call_breaks(released, now):
    """Each old parameter keeps its name, its default, any position, and the ways in which it can be given."""
    positions = {name: (position, kind, default) for position, (kind, name, default) in enumerate(map(_parts, now))}
    for position, (kind, name, default) in enumerate(map(_parts, released)):
        new_position, new_kind, new_default = positions.pop(name, (None, None, None))
        widened = new_kind == "POSITIONAL_OR_KEYWORD" and kind.endswith("_ONLY")
        if new_kind != kind and not widened:
            yield f"{name} is no longer {kind}"
        elif kind.startswith("POSITIONAL") and new_position != position:
            yield f"{name} has moved"
        elif default and new_default != default:
            yield f"{name} no longer defaults to {default}"
    for name, (position, kind, default) in positions.items():
        takes_extras = any(each.startswith("VAR_POSITIONAL") for each in released[: position + 1])
        if not kind.startswith("VAR") and (not default or (kind.startswith("POSITIONAL") and takes_extras)):
            yield f"{name} is new, and not optional"


def _parts(parameter):
    kind, _, rest = parameter.partition(" ")
    name, _, default = rest.partition("=")
    return kind, name, default


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items())
    print("{", ",\n".join(lines), "}", sep="\n")
