"""New tensors on their way in: which may come, which have come, and their fingerprint."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager

import xxhash

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import FLOAT_TYPES, TensorInfo, WeightsError
from engine_worker.engines.buffers import Buffer, Discard
from engine_worker.engines.interface import WeightHolder
from engine_worker.updates.writers import Writers
from tidegate.transfer.names import without_wrappers


class UpdateChecker:
    """A source calls `begin` for a tensor, fills the buffer inside `writing`, and calls `end`.

    Several threads may do so at once. The methods raise WeightsError, naming the tensor.
    """

    def __init__(self, holder: WeightHolder, spec: CheckpointSpec, writers: Writers) -> None:
        self._writers = writers
        self._turn = writers.next_turn()
        self.staged = holder.stage()
        self._shapes = spec.shapes
        self._lock = threading.Lock()
        self._unfinished: set[str] = set()
        self._hashes: dict[str, bytes] = {}
        # A model with tied embeddings has no head of its own, but a trainer may still send one.
        self._tied_head_hash: bytes | None = None
        # A trainer whose reply was lost sends its last part again. While this is set, a tensor may
        # come a second time, provided that it has the same bytes.
        self.expects_repeats = False

    @property
    def count(self) -> int:
        return len(self._hashes)

    @property
    def tied_names(self) -> tuple[str, ...]:
        return (EMBEDDING, LM_HEAD) if self._is_tied_head(LM_HEAD) else ()

    def missing(self) -> list[str]:
        return [name for name in self._shapes if name not in self._hashes]

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = self._shapes.get(EMBEDDING if self._is_tied_head(name) else name)
        if expected is None and not is_derived(name):
            raise WeightsError(f"the model has no tensor {name}")
        if expected is not None and shape != expected:
            message = f"tensor {name} has shape {list(shape)}; the model's has {list(expected)}"
            raise WeightsError(message)

    def check_new(self, names: Iterable[str]) -> None:
        """For tensors that have only been announced."""
        announced: set[str] = set()
        for name in names:
            if name in announced or self._hash_of(name):
                raise _given_twice(name)
            announced.add(name)

    def own_name(self, name: str) -> str:
        """The model's name for a tensor that was saved or sent from inside a wrapper."""
        return name if name in self._shapes else without_wrappers(name)

    def begin(self, tensor: TensorInfo) -> Buffer:
        name = self.own_name(tensor.name)
        self.check_shape(name, tensor.shape)
        if tensor.dtype not in FLOAT_TYPES:
            expected = ", ".join(FLOAT_TYPES)
            raise WeightsError(f"tensor {name} has type {tensor.dtype}; expected {expected}")
        tensor = TensorInfo(name, tensor.dtype, tensor.shape)
        with self._lock:
            is_repeat = self._hash_of(name) is not None
            if name in self._unfinished or (is_repeat and not self.expects_repeats):
                raise _given_twice(name)
            self._unfinished.add(name)
            if is_repeat or name not in self._shapes:
                return Discard(tensor)
            return self.staged.lend(tensor)

    def writing(self) -> AbstractContextManager[None]:
        return self._writers.writing(self._turn)

    def end(self, tensor: TensorInfo, digest: bytes) -> None:
        """`digest` is of the source's bytes."""
        name = self.own_name(tensor.name)
        tensor_hash = tensor.dtype.encode() + digest
        with self._lock:
            if self._hash_of(name) not in (None, tensor_hash):
                raise _given_twice(name)
            self._unfinished.remove(name)
            if name in self._shapes:
                self._hashes[name] = tensor_hash
            elif self._is_tied_head(name):
                self._tied_head_hash = tensor_hash

    def count_unseen(self, name: str, update: int) -> None:
        """For a tensor that went straight into the engine, so that only its name is known."""
        if name in self._shapes:
            self._hashes[name] = str(update).encode()

    def seal(self, *, partial: bool) -> str:
        """Check the tensors as a whole, and return their fingerprint."""
        if self._unfinished:
            raise WeightsError(f"only a part of tensor {min(self._unfinished)} was given")
        if not self._hashes:
            raise WeightsError("no tensors were given")
        missing = self.missing()
        if missing and not partial:
            names = ", ".join(missing[:3]) + (", ..." if missing[3:] else "")
            raise WeightsError(
                f"{len(missing)} of {len(self._shapes)} tensors are missing: {names}"
            )
        if self._tied_head_hash not in (None, self._hashes.get(EMBEDDING)):
            message = f"tensor {LM_HEAD} differs from {EMBEDDING}, to which the model ties it"
            raise WeightsError(message)
        # Workers of two releases compare fingerprints, so this must never change.
        entries = [name.encode() + self._hashes[name] for name in sorted(self._hashes)]
        return xxhash.xxh3_128_hexdigest(b"".join(entries))

    def _is_tied_head(self, name: str) -> bool:
        return name == LM_HEAD and name not in self._shapes

    def _hash_of(self, name: str) -> bytes | None:
        return self._tied_head_hash if self._is_tied_head(name) else self._hashes.get(name)


def _given_twice(name: str) -> WeightsError:
    return WeightsError(f"tensor {name} was given twice; are two trainers updating this fleet?")


def is_derived(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies, which follow from the config."""
    return name.endswith("rotary_emb.inv_freq")
