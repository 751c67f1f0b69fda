"""JSON, compressed into text that a page or a store's column can hold."""

import base64
import json
import zlib
from typing import Any

_LEVEL = 4  # the default takes three times as long, for a tenth less
_MAX_BYTES = 2**27  # far more than a store ever holds of one profile


def pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), _LEVEL)).decode()


def unpack(packed: str) -> Any:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(base64.b64decode(packed), _MAX_BYTES)
    except zlib.error as error:
        raise ValueError(error) from None
    if not inflater.eof:
        raise ValueError(f"it is truncated, or holds over {_MAX_BYTES >> 20} MiB")
    return json.loads(text)
