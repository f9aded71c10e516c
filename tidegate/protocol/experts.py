"""Routed experts: the ids of the experts that each layer of a mixture chose for each position.

A position's ids are its row, `[layers, top_k]`, in which a dense layer has zeros. The row of a
position comes with the token that follows it, so a choice's last token has none.
"""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

# Among the features in a worker's report, if it records them.
ROUTED_EXPERTS = "routed_experts"
# As a start, it stands for the last position of each prompt: one row for each output token.
OUTPUT_ONLY = -1

Rows = npt.NDArray[np.unsignedinteger[Any]]  # [positions, layers, top_k]
# On a link: the position of the first row, and the rows in base64.
EncodedRows = tuple[int, str]


@dataclass(frozen=True, slots=True)
class ExpertShape:
    layers: int  # the dense ones too
    top_k: int
    experts: int  # in a layer

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger[Any]]:
        return np.dtype("u1" if self.experts <= 256 else "<u2")

    @property
    def row_bytes(self) -> int:
        return self.layers * self.top_k * self.dtype.itemsize

    def rows_of(self, data: bytes | memoryview) -> Rows:
        return np.frombuffer(data, self.dtype).reshape(-1, self.layers, self.top_k)


def first_position(start: int, prompt_len: int) -> int:
    return prompt_len - 1 if start == OUTPUT_ONLY else start


def encode_rows(position: int, rows: Rows) -> EncodedRows:
    return position, base64.b64encode(rows.tobytes()).decode()
