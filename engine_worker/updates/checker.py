"""New tensors on their way in: which may come, which have come, and their fingerprint."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

from engine_worker.checkpoints.fused import Piece, find_piece, lacking_pieces
from engine_worker.checkpoints.naming import is_adapter_tensor
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import FLOAT_TYPES, Bytes, TensorInfo, WeightsError
from engine_worker.engines.buffers import Address, Buffer, Discard
from engine_worker.engines.interface import WeightHolder
from engine_worker.updates.writers import Writers
from readiness.records import Announced
from tidegate.transfer.names import without_wrappers


class UpdateChecker:
    """A reader calls `begin` for a tensor, fills the buffer inside `writing`, and calls `end`.

    Several threads may do so at once. The methods raise WeightsError, naming the tensor.
    """

    def __init__(self, holder: WeightHolder, spec: CheckpointSpec, writers: Writers) -> None:
        self._writers = writers
        self._turn = writers.next_turn()
        self.staged = holder.stage()
        self.spec = spec
        self._shapes = spec.shapes
        self._naming = spec.naming
        self._lock = threading.Lock()
        self._unfinished: set[str] = set()
        self._hashes: dict[str, bytes] = {}
        self._sent_apart: dict[str, _FusedTensor] = {}  # by the fused tensor's name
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
        """As a trainer may spell them."""
        naming = self._naming
        if not self._is_tied_head(naming.head):
            return ()
        return naming.embedding, naming.head, *naming.aliases

    @property
    def vision_fingerprint(self) -> str | None:
        """Of the vision tensors so far. None if the model has none, and empty if none came."""
        if not self.spec.vision:
            return None
        return fingerprints_of(self._hashes, self.spec).vision or ""

    def missing(self) -> list[str]:
        return [name for name in self._shapes if name not in self._hashes]

    def check_list(self, tensors: Iterable[Announced], *, passed_through: bool = False) -> None:
        """Refuses a wrong list before anything is waited for.

        A backend is given what is `passed_through` as it is, so nothing is renamed or fused.
        """
        shapes: dict[str, tuple[int, ...]] = {}
        for tensor in tensors:
            name = tensor.name if passed_through else self._own_name(tensor.name)
            if name in shapes or self._hash_of(name):
                raise _given_twice(name)
            shapes[name] = tensor.shape
        for name, shape in shapes.items():
            self._check_shape(name, shape)
            if passed_through and (piece := find_piece(name, self._shapes)):
                advice = f"send {piece.fused_name} whole"
                raise WeightsError(f"the model has no tensor {name}; {advice}")

    def begin(self, tensor: TensorInfo) -> Buffer:
        name = self._own_name(tensor.name)
        self._check_shape(name, tensor.shape)
        if tensor.dtype not in FLOAT_TYPES:
            expected = ", ".join(FLOAT_TYPES)
            raise WeightsError(f"tensor {name} has type {tensor.dtype}; expected {expected}")
        tensor = TensorInfo(name, tensor.dtype, tensor.shape)
        with self._lock:
            is_repeat = self._hash_of(name) is not None
            if name in self._unfinished or (is_repeat and not self.expects_repeats):
                raise _given_twice(name)
            self._unfinished.add(name)
            return Discard(tensor) if is_repeat else self._lend(tensor)

    def writing(self) -> AbstractContextManager[None]:
        return self._writers.writing(self._turn)

    def end(self, tensor: TensorInfo, digest: bytes) -> None:
        """`digest` is of the source's bytes."""
        name = self._own_name(tensor.name)
        new_hash = tensor_hash(tensor, digest)
        with self._lock:
            if self._hash_of(name) not in (None, new_hash):
                raise _given_twice(name)
            self._unfinished.remove(name)
            if name in self._shapes:
                self._hashes[name] = new_hash
            elif self._is_tied_head(name):
                self._tied_head_hash = new_hash
            elif piece := find_piece(name, self._shapes):
                self._end_piece(piece, new_hash)

    def count_unseen(self, name: str, update: int) -> None:
        """For a tensor that went straight into the engine, so that only its name is known."""
        if name in self._shapes:
            self._hashes[name] = str(update).encode()

    def seal(self, *, partial: bool) -> str:
        """Check the tensors as a whole, and return the fingerprint of those that text needs.

        A vision tower may be left out, but only whole.
        """
        if self._unfinished:
            raise WeightsError(f"only a part of tensor {min(self._unfinished)} was given")
        if begun := self._sent_apart.keys() - self._hashes.keys():
            raise lacking_pieces(min(begun))
        if not self._hashes:
            raise WeightsError("no tensors were given")
        missing = self.missing()
        if not self.vision_fingerprint:
            missing = [name for name in missing if name not in self.spec.vision]
        if missing and not partial:
            names = ", ".join(missing[:3]) + (", ..." if missing[3:] else "")
            raise WeightsError(
                f"{len(missing)} of {len(self._shapes)} tensors are missing: {names}"
            )
        head, embedding = self._naming.head, self._naming.embedding
        if self._tied_head_hash not in (None, self._hashes.get(embedding)):
            raise WeightsError(
                f"tensor {head} differs from {embedding}, to which the model ties it"
            )
        return fingerprints_of(self._hashes, self.spec).text

    def _own_name(self, name: str) -> str:
        """The model's name for a tensor that has its saved name, or comes from inside a wrapper."""
        if name in self._shapes:
            return name
        name = without_wrappers(name)
        return name if name in self._shapes else self._naming.rename(name)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if piece := find_piece(name, self._shapes):
            piece.check_shape(name, shape)
            return
        expected = self._shape_of(name)
        if expected is None and not self._naming.is_unused(name):
            raise _unknown(name)
        if expected is not None and shape != expected:
            message = f"tensor {name} has shape {list(shape)}; the model's has {list(expected)}"
            raise WeightsError(message)

    def _lend(self, tensor: TensorInfo) -> Buffer:
        if tensor.name in self._sent_apart:
            raise _given_twice(tensor.name)
        if tensor.name in self._shapes:
            return self.staged.lend(tensor)
        piece = find_piece(tensor.name, self._shapes)
        if not piece:
            return Discard(tensor)
        name = piece.fused_name
        if name not in self._sent_apart:
            if name in self._unfinished or name in self._hashes:
                raise _given_twice(name)
            fused = TensorInfo(name, tensor.dtype, self._shapes[name])
            self._sent_apart[name] = _FusedTensor(fused, self.staged.lend(fused))
        return self._sent_apart[name].lend(tensor, piece)

    def _end_piece(self, piece: Piece, piece_hash: bytes) -> None:
        fused = self._sent_apart[piece.fused_name]
        fused.hashes[piece.place] = piece_hash
        if len(fused.hashes) == piece.total:
            piece.check_all(fused.shapes)
            self._hashes[piece.fused_name] = fused.joint_hash()

    def _is_tied_head(self, name: str) -> bool:
        return name == self._naming.head and name not in self._shapes

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        if self._is_tied_head(name):
            return self._shapes.get(self._naming.embedding)
        return self._shapes.get(name)

    def _hash_of(self, name: str) -> bytes | None:
        if self._is_tied_head(name):
            return self._tied_head_hash
        piece = find_piece(name, self._shapes)
        if piece and piece.fused_name in self._sent_apart:
            return self._sent_apart[piece.fused_name].hashes.get(piece.place)
        return self._hashes.get(name)


class _FusedTensor:
    """The buffer of a tensor that the model holds fused, and a trainer sends in pieces."""

    def __init__(self, tensor: TensorInfo, buffer: Buffer) -> None:
        self._tensor = tensor
        self._buffer = buffer
        self.hashes: dict[int, bytes] = {}  # of those that have arrived, by `Piece.place`
        self.shapes: dict[int, tuple[int, ...]] = {}

    def lend(self, tensor: TensorInfo, piece: Piece) -> Buffer:
        if tensor.dtype != self._tensor.dtype:
            raise WeightsError(
                f"tensor {tensor.name} is {tensor.dtype}, but other pieces of "
                f"{self._tensor.name} are {self._tensor.dtype}"
            )
        self.shapes[piece.place] = tensor.shape
        return _Section(self._buffer, tensor, piece.first_value(tensor.shape))

    def joint_hash(self) -> bytes:
        return xxhash.xxh3_128_digest(b"".join(self.hashes[place] for place in sorted(self.hashes)))


@dataclass(frozen=True, slots=True)
class _Section:
    """The `Buffer` of one piece, within that of the fused tensor."""

    fused: Buffer
    tensor: TensorInfo
    first_value: int

    @property
    def address(self) -> Address | None:
        address = self.fused.address
        if not address:
            return None
        return replace(address, offset=address.offset + self._start_as(address.dtype))

    def write(self, start: int, piece: Bytes) -> None:
        self.fused.write(self._start_as(self.tensor.dtype) + start, piece)

    def _start_as(self, dtype: str) -> int:
        return self.first_value * FLOAT_TYPES[dtype].width


def tensor_hash(tensor: TensorInfo, digest: bytes) -> bytes:
    return tensor.dtype.encode() + digest


class Fingerprints(NamedTuple):
    text: str
    vision: str | None = None


def fingerprints_of(hashes: dict[str, bytes], spec: CheckpointSpec) -> Fingerprints:
    """They are kept apart, so that a worker with no vision tower agrees on the first."""
    of_text = {name: each for name, each in hashes.items() if name not in spec.vision}
    of_vision = {name: each for name, each in hashes.items() if name in spec.vision}
    return Fingerprints(fingerprint_of(of_text), fingerprint_of(of_vision) if of_vision else None)


def fingerprint_of(hashes: dict[str, bytes]) -> str:
    """Workers of two releases compare fingerprints, so this must never change."""
    entries = [name.encode() + hashes[name] for name in sorted(hashes)]
    return xxhash.xxh3_128_hexdigest(b"".join(entries))


def _unknown(name: str) -> WeightsError:
    message = f"the model has no tensor {name}"
    if is_adapter_tensor(name):
        message += (
            "; that is a name from a PEFT model, so merge its adapter first, "
            "or give the model itself to TrainerClient.push"
        )
    return WeightsError(message)


def _given_twice(name: str) -> WeightsError:
    return WeightsError(f"tensor {name} was given twice; are two trainers updating this fleet?")
