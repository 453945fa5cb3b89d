"""Where a schema's `$ref` leads."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urldefrag, urljoin

from prefixq_engine.errors import PromptError
from prefixq_engine.text.grammars.schema_limits import pointed_at

ROOT_ADDRESS = "file:///"
"""Only a base for relative addresses. Nothing is ever fetched."""
LONGEST_ADDRESS = 2048


class References:
    """Follows JSON pointers, anchors and `$id`s within one document."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._named: dict[tuple[str, str], Mapping[str, Any]] = {(ROOT_ADDRESS, ""): root}
        """Schemas by their address and anchor."""
        self._bases: dict[int, str] = {}
        """By the `id` of each schema with a `$ref`, the address to which that is relative."""
        self._index(root, ROOT_ADDRESS)

    def target(self, schema: Mapping[str, Any]) -> Any:
        """What the schema's `$ref` names. Raises PromptError if that is not in the document."""
        address, fragment = _resolved(self._bases[id(schema)], schema["$ref"])
        target = self._named.get((address, fragment))
        if target is None and (address, "") in self._named:
            target = pointed_at(f"#{fragment}", self._named[address, ""])
        if target is None:
            message = f"The '$ref' {schema['$ref'][:100]!r} names no part of the schema. Put its target under '$defs'."
            raise PromptError(message, "invalid_schema")
        return target

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for child in value:
                self._index(child, base)
        if not isinstance(value, dict):
            return
        if isinstance(value.get(self._id_keyword), str):
            base, anchor = _resolved(base, value[self._id_keyword])
            self._named.setdefault((base, anchor), value)
        if isinstance(value.get("$anchor"), str):
            self._named.setdefault((base, value["$anchor"]), value)
        if "$ref" in value:
            self._bases[id(value)] = base
        for child in value.values():
            self._index(child, base)


def _resolved(base: str, reference: str) -> tuple[str, str]:
    """The address and the fragment of a reference."""
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        raise PromptError(f"The '$id' or '$ref' {reference[:100]!r} is no URI. Correct it.", "invalid_schema") from None
    if len(address) > LONGEST_ADDRESS:
        raise PromptError(f"An '$id' or '$ref' may have {LONGEST_ADDRESS:,} characters. Shorten it.", "invalid_schema")
    return address, fragment
