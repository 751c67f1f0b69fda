"""JSON, compressed into text that a page or a store's column can hold."""

import base64
import json
import zlib
from typing import Any

_LEVEL = 4  # the default takes three times as long, for a tenth less


def pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), _LEVEL)).decode()


def unpack(packed: str) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(packed)))
    except zlib.error as error:
        raise ValueError(error) from None
