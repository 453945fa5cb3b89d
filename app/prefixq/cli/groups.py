"""Lets commands share their options in groups."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any

import typer

ACCEPTED_EVERYWHERE: dict[str, Any] = {
    "broker_url": str | None,
    "checkpoint_url": str | None,
    "lease_seconds": str | None,
    "device": str | None,
    "threads": str | None,
    "context_length": str | None,
    "cache_memory": str | None,
    "dtype": str | None,
    "no_cache": bool,
}
"""A command that has no use for one of these accepts and ignores it, so that one list serves all processes."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options as one parameter. Typer sees its fields in that parameter's place."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    flat = {name: parameter for name, parameter in parameters.items() if name not in groups}
    for group in groups.values():
        flat |= inspect.signature(group).parameters
    for name, kind in ACCEPTED_EVERYWHERE.items():
        flat.setdefault(name, _ignored_option(name, kind))

    @wraps(command)
    def flattened(**values: Any) -> None:
        arguments = {name: values[name] for name in parameters if name not in groups}
        for name, group in groups.items():
            arguments[name] = group(**{field.name: values[field.name] for field in fields(group)})
        command(**arguments)

    keyword_only = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat.values()]
    flattened.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    flattened.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    return flattened


def _ignored_option(name: str, kind: Any) -> Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", hidden=True)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
