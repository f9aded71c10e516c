"""A sampling mask: the ids of the tokens that one token was drawn from.

It may list most of a vocabulary, so it travels as one string, and is held as an array.
"""

import base64

import numpy as np
import numpy.typing as npt

Mask = npt.NDArray[np.int32]
_ID_TYPE = np.dtype("<i4")


def encode_mask(token_ids: npt.ArrayLike) -> str:
    return base64.b64encode(np.asarray(token_ids, _ID_TYPE).tobytes()).decode()


def decode_mask(text: str) -> Mask:
    return np.frombuffer(base64.b64decode(text), _ID_TYPE)
