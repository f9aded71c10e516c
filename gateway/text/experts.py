"""A choice's routed experts, as the gateway holds them."""

from dataclasses import dataclass, field

from tidegate.protocol.experts import ExpertShape, Rows


@dataclass(slots=True)
class RoutedExperts:
    """The rows of the positions from `start` up to `end`. They are only ever added to."""

    shape: ExpertShape
    start: int
    end: int
    _shared: tuple[bytes, ...] = ()  # the first rows, which its prompt's other choices have too
    _own: bytearray = field(default_factory=bytearray)

    def __len__(self) -> int:
        return self.end - self.start

    def begin_with(self, shared: list[bytes]) -> None:
        self._shared = tuple(shared)
        self.end += sum(map(len, shared)) // self.shape.row_bytes

    def add(self, position: int, data: bytes) -> None:
        count, rest = divmod(len(data), self.shape.row_bytes)
        if position != self.end or rest:
            raise ValueError(f"routed experts came for position {position}, and not {self.end}")
        self._own += data
        self.end += count

    def pieces(self) -> list[bytes | bytearray]:
        """Whole rows, in order, of the type `shape.dtype`. Nothing is copied."""
        return [*self._shared, self._own]

    def rows(self) -> Rows:
        return self.shape.rows_of(b"".join(self.pieces()))
