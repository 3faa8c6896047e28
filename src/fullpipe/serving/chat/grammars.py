"""Write the llguidance grammar of an answer."""

import json
from collections.abc import Mapping
from typing import Any

# With free white space, a weak model fills its answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(schema: Mapping[str, Any]) -> str:
    return f"start: %json {json.dumps({'x-guidance': _LAYOUT, **schema})}"
