"""An adapter's two PEFT files as one HTTP body, from a trainer or from another worker.

The body has a line of JSON, with `adapter_config.json` and a checksum in it, and then the bytes of
`adapter_model.safetensors`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import orjson
import xxhash

MOST_BYTES = 2 << 30

_FORMAT = 1
_FIRST_LINE = re.compile(rb"[^\n]{0,4194304}\n")
_ALIGNMENT = 64  # of the tensors in the body, so that they can be read where they lie
_PIECE_BYTES = 1 << 20


class LoraFiles(NamedTuple):
    config: bytes  # adapter_config.json
    tensors: bytes | memoryview  # adapter_model.safetensors


class AdapterBody:
    """It can be sent any number of times."""

    def __init__(self, config: bytes, *tensor_file: bytes | memoryview) -> None:
        """The file of tensors may be in any number of parts, which are not copied."""
        checksum = _checksum(config, *tensor_file)
        line = orjson.dumps({"format": _FORMAT, "config": config.hex(), "checksum": checksum})
        line += b" " * (-(len(line) + 1) % _ALIGNMENT) + b"\n"
        self._parts = [memoryview(part) for part in (line, *tensor_file)]
        self.headers = {
            "content-type": "application/octet-stream",
            "content-length": str(sum(map(len, self._parts))),
        }

    def __iter__(self) -> Iterator[bytes]:
        """In pieces of about one size, since each costs a write and is copied by each layer."""
        gathered: list[memoryview] = []
        size = 0
        for part in self._parts:
            for start in range(0, len(part), _PIECE_BYTES):
                gathered.append(part[start : start + _PIECE_BYTES])
                size += len(gathered[-1])
                if size >= _PIECE_BYTES:
                    yield b"".join(gathered)
                    gathered, size = [], 0
        yield b"".join(gathered)


def parse_adapter_body(body: memoryview) -> LoraFiles:
    """The tensors are a view of `body`. Raises ValueError."""
    found = _FIRST_LINE.match(body)
    line = found[0] if found else b""
    try:
        fields = orjson.loads(line)
        if fields["format"] != _FORMAT:
            raise ValueError
        files = LoraFiles(bytes.fromhex(fields["config"]), body[len(line) :])
        checksum = fields["checksum"]
    except (ValueError, KeyError, TypeError):
        message = f"the body is no adapter in format {_FORMAT}, as TrainerClient.push sends it"
        raise ValueError(message) from None
    if checksum != _checksum(*files):
        raise ValueError("the adapter was damaged on its way")
    return files


def _checksum(*parts: bytes | memoryview) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
