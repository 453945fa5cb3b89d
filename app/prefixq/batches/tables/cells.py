"""A cell's value as text and as JSON."""

import base64
import json
import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any

from prefixq.batches.tables.table import ABSENT

EXACT_IN_A_FLOAT = 1 << 53
PANDAS_NULLS = ("NAType", "NaTType")


def is_empty(value: Any) -> bool:
    """Returns whether a cell has nothing, or nothing but spaces."""
    return not value.strip() if isinstance(value, str) else is_null(value)


def is_null(value: Any) -> bool:
    """Rows that come from `DataFrame.to_dict` hold the nulls of pandas, which is not imported for that."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, Decimal):
        return value.is_nan()
    return value is None or value is ABSENT or type(value).__name__ in PANDAS_NULLS


def cell_text(value: Any) -> str:
    """Returns a string as it is, null as no text, a date in ISO 8601, and any other value as JSON."""
    if isinstance(value, str):
        return value
    plain = as_json_value(value)
    if plain is None:
        return ""
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_json_value(value: Any) -> Any:
    """Returns the value in the types that JSON has. NaN becomes null, and bytes that are no UTF-8 become base64."""
    if isinstance(value, str | int):
        return value
    if is_null(value):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): as_json_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_value(each) for each in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Enum):
        return as_json_value(value.value)
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return as_json_value(value.tolist())
    return str(value)


def encodable(text: str) -> str:
    """Returns the text with a question mark for each lone surrogate, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _bytes_as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
