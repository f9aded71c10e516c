"""What the worker's code finds out about a model for `tidegate serve`, which can't import it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True, slots=True)
class Needs:
    generates: bool  # and so has a KV pool, which takes what it is given
    parameters: int  # counted only if it has GPUs
    host_size: int  # bytes
    gpu_sizes: list[int]  # the bytes of each GPU that it may use

    def write(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(**json.loads(file.read_text()))
