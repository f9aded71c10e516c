"""What a tensor adds to the weights' fingerprint."""

import xxhash
from torch import Tensor


class Digest:
    """Of one tensor. A sum can't see values change places, but a hash needs them on the host."""

    def __init__(self, *, exact: bool) -> None:
        self._hash = xxhash.xxh3_128() if exact else None
        self._sum = 0

    def add(self, data: Tensor, checksum: int) -> None:
        self._sum = (self._sum + checksum) % 2**64
        if self._hash:
            self._hash.update(data.cpu().numpy().data)

    def hex(self) -> str:
        return self._hash.hexdigest() if self._hash else f"{self._sum:016x}"
