"""Refuses an option that takes one value and is given two, since the first would be dropped without a word."""

from copy import copy
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption


class SingleValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [each for each in self.params if isinstance(each, TyperOption) and not (each.is_flag or each.multiple)]
        parser = self.make_parser(ctx)
        for option in single:
            repeatable = copy(option)
            repeatable.multiple = True
            repeatable.add_to_parser(parser, ctx)
        values, _, _ = parser.parse_args(list(args))
        for option in single:
            if len(set(values.get(option.name or "") or ())) > 1:
                raise typer.BadParameter("it is given twice and takes one value; remove one", ctx, option)
        return super().parse_args(ctx, args)
