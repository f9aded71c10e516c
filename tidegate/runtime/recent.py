"""A cache with a limit on its values' total size."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """The values that were used last. Safe to share between threads."""

    def __init__(self, limit: int, size_of: Callable[[V], int] = lambda _: 1) -> None:
        self._values: OrderedDict[K, V] = OrderedDict()
        self._room = limit
        self._size_of = size_of
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def keep(self, key: K, value: V) -> V:
        """Returns the value that the key has already, if it has one, so that users share it."""
        with self._lock:
            if key in self._values:
                return self._values[key]
            self._values[key] = value
            self._room -= self._size_of(value)
            while self._room < 0:
                _, oldest = self._values.popitem(last=False)
                self._room += self._size_of(oldest)
            return value
