"""The public names and signatures as text. `python -m tests.public_api > tests/public_api.txt` renews the snapshot.

Annotations are left out, since their text varies with the versions of Python and torch.
"""

import dataclasses
import enum
import functools
import importlib
import inspect

import moedist

MODULES = ("moedist", "moedist.router", "moedist.quant", "moedist.gemm", "moedist.comm", "moedist.hf")
# Members of public classes that the packages share among themselves. The docs do not name them.
INTERNAL = {
    "BalanceConfig": {"losses"},
    "ExchangeConfig": {"check"},
    "Recipe": {"keeps_inputs", "quantized", "weight_block_rows"},
    "RouterConfig": {"check", "check_takes_bias", "group_limit", "normalizes"},
    "Routing": {"masked", "of_tokens"},
}


class Text(str):
    __repr__ = str.__str__


def default_text(value):
    """A config that has its own defaults is short, so that a new field of it changes only its own lines."""
    if dataclasses.is_dataclass(value) and value == type(value)():
        return Text(f"{type(value).__name__}()")
    return Text(f"{type(value).__name__}.{value.name}" if isinstance(value, enum.Enum) else repr(value))


def signature_text(function):
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else default_text(each.default)
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def public_fields(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field for field in fields if not field.name.startswith("_")]


def field_lines(cls):
    for field in public_fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = "" if default is dataclasses.MISSING else f" = {default_text(default)}"
        yield f"{'keyword ' if field.kw_only else ''}field {field.name}{value}"


def member_lines(cls):
    """What the class and its bases in this project define. What it inherits from other libraries is theirs."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("moedist")]
    for name, member in sorted({name: member for base in ours for name, member in vars(base).items()}.items()):
        if name.startswith("_") or name in INTERNAL.get(cls.__name__, ()):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"property {name}"
        elif isinstance(member, classmethod | staticmethod):
            yield f"{type(member).__name__} {name}{signature_text(member.__func__)}"
        elif inspect.isfunction(member):
            yield f"def {name}{signature_text(member)}"


def class_lines(cls):
    if issubclass(cls, enum.Enum):
        return [f"{member.name} = {member.value!r}" for member in cls]
    if dataclasses.is_dataclass(cls):
        constructor = field_lines(cls)
    elif getattr(cls.__init__, "__module__", "").startswith("moedist"):
        constructor = [f"def __init__{signature_text(cls.__init__)}"]
    else:
        constructor = ["inherited __init__"]
    return [*constructor, *member_lines(cls)]


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def lines_of(name, value):
    if inspect.ismodule(value):
        return [f"module {name}"]
    if inspect.isclass(value):
        return [f"class {name}", *(f"    {line}" for line in class_lines(value))]
    return [f"def {name}{signature_text(value)}"]


def describe():
    layer = moedist.MoE(moedist.MoEConfig(32, 32, 4, 2))
    parts = [(f"moedist.MoE().{name}.forward", getattr(layer, name).forward) for name in ("experts", "gate")]
    return [line for name, value in (*public_objects(), *parts) for line in lines_of(name, value)]


if __name__ == "__main__":
    print(*describe(), sep="\n")
