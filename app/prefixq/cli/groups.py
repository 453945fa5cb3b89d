"""Lets commands share their options in groups."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any

import typer

EVERYWHERE: dict[str, Any] = dict.fromkeys(
    "broker_url checkpoint_url lease_seconds device threads context_length cache_memory dtype".split(), str | None
) | {"no_cache": bool}
"""A command that has no use for one of these accepts it, so that one list of options serves all processes."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command may take a dataclass of options as one parameter. Typer sees its fields in the parameter's place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = {name: each for name, each in own.items() if name not in groups}
    flat |= {name: each for parameters in fields.values() for name, each in parameters.items()}
    for name, kind in EVERYWHERE.items():
        unused = Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", hidden=True)]  # type: ignore[valid-type]
        flat.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=unused))

    @wraps(command)
    def flattened(**given: Any) -> None:
        given |= {name: groups[name](**{field: given[field] for field in fields[name]}) for name in groups}
        command(**{name: given[name] for name in own})

    parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in flat.values()]
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {name: each.annotation for name, each in flat.items()}
    return flattened
