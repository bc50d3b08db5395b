"""The public names, arguments and flags of the package that is imported."""

import dataclasses
import importlib
import inspect

import typer

MODULES = ("", ".avalanche", ".geometry", ".learn2learn", ".plots")


def arguments(function):
    """[name, kind, whether it is required] for each parameter."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is p.empty] for p in parameters]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hdfa_plugins")]
    found = dict.fromkeys(getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        found |= {field.name: None for field in dataclasses.fields(kind)}
    for name in {name for base in ours for name in vars(base)} - set(found):
        value = getattr(kind, name)
        found[name] = arguments(value) if inspect.isroutine(value) else None
    return {name: found[name] for name in sorted(found) if not name.startswith("_")}


def surface(modules=MODULES):
    from hdfa_plugins.cli import app

    found = {}
    for suffix in modules:
        module = importlib.import_module(f"hdfa_plugins{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value)
            if inspect.isclass(value):
                found |= {f"{path}.{key}": own for key, own in members(value).items()}
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                found[f"hdfa {name} {flag}"] = None
    return found
