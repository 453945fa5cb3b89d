"""Reads Python keywords as the commands read their options, so that the same spellings and variables hold."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import typer

from prefixq.batches.errors import OptionError
from prefixq.cli.groups import with_groups
from prefixq.cli.options import Storage, Working

NAMES = {field.name for group in (Storage, Working) for field in fields(group)}


def parse_keywords(keywords: Mapping[str, Any]) -> tuple[Storage, Working]:
    """Takes some of the `NAMES`. None stands for the variable or the default. Raises OptionError."""
    parsed: list[tuple[Storage, Working]] = []

    @with_groups
    def collect(storage: Storage, working: Working) -> None:
        parsed.append((storage, working))

    app = typer.Typer(add_completion=False)
    app.command()(collect)
    command = typer.main.get_command(app)
    switch_names = {field.name for field in fields(Working) if field.type is bool}
    given = {name: value for name, value in keywords.items() if value is not None}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if name not in switch_names]
    try:
        with command.make_context("prefixq", arguments) as context:
            command.invoke(context)
    except typer.BadParameter as error:
        raise OptionError(error.format_message()) from None
    storage, working = parsed[0]
    switches: dict[str, Any] = {name: bool(value) for name, value in given.items() if name in switch_names}
    return storage, replace(working, **switches)
