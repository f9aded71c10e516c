"""New tensors on their way in: each is checked before the engine sees it."""

from collections.abc import Iterable

import xxhash

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.interface import WeightHolder


class UpdateChecker:
    """Its methods raise WeightsError, naming the tensor."""

    def __init__(self, holder: WeightHolder, spec: CheckpointSpec) -> None:
        self.staged = holder.stage()
        self._shapes = spec.shapes
        self._hashes: dict[str, bytes] = {}
        # A model with tied embeddings has no head of its own, but a trainer may still send one.
        self._tied_head_hash: bytes | None = None
        # A trainer whose reply was lost sends its last part again. While this is set, a tensor may
        # come a second time, provided that it has the same bytes.
        self.expects_repeats = False

    @property
    def count(self) -> int:
        return len(self._hashes)

    def missing(self) -> list[str]:
        return [name for name in self._shapes if name not in self._hashes]

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        is_tied_head = name == LM_HEAD and name not in self._shapes
        expected = self._shapes.get(EMBEDDING if is_tied_head else name)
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

    def add(self, tensor: RawTensor) -> None:
        self.check_shape(tensor.name, tensor.shape)
        if is_derived(tensor.name):
            return
        if not tensor.is_finite():
            raise WeightsError(f"tensor {tensor.name} holds NaN or infinity")
        digest = tensor.dtype.encode() + xxhash.xxh3_128_digest(tensor.data.data)
        earlier = self._hash_of(tensor.name)
        if earlier == digest and self.expects_repeats:
            return
        if earlier:
            raise _given_twice(tensor.name)
        if tensor.name in self._shapes:
            self.staged.add(tensor)
            self._hashes[tensor.name] = digest
        else:
            self._tied_head_hash = digest

    def count_unseen(self, name: str, update: int) -> None:
        """For a tensor that went straight into the engine, so that only its name is known."""
        if name in self._shapes:
            self._hashes[name] = str(update).encode()

    def seal(self, *, partial: bool) -> str:
        """Check the tensors as a whole, and return their fingerprint."""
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

    def _hash_of(self, name: str) -> bytes | None:
        if name == LM_HEAD and name not in self._shapes:
            return self._tied_head_hash
        return self._hashes.get(name)


def _given_twice(name: str) -> WeightsError:
    return WeightsError(f"tensor {name} was given twice; are two trainers updating this fleet?")


def is_derived(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies, which follow from the config."""
    return name.endswith("rotary_emb.inv_freq")
