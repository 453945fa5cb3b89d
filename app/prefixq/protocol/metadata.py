"""A user's own labels on a batch or a response. They come back as they were given."""

from typing import Annotated

from pydantic import Field

from prefixq.protocol.shape import at_most

MAX_METADATA_KEYS = 16

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=MAX_METADATA_KEYS),
    at_most(MAX_METADATA_KEYS),
]
