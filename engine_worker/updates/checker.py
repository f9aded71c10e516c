"""New tensors on their way in: each is checked before the engine sees it."""

import xxhash

from engine_worker.checkpoints.config import EMBEDDING, LM_HEAD
from engine_worker.checkpoints.spec import CheckpointSpec
from engine_worker.checkpoints.tensor import RawTensor, WeightsError
from engine_worker.engines.interface import WeightHolder


class UpdateChecker:
    def __init__(self, engine: WeightHolder, spec: CheckpointSpec) -> None:
        self.staged = engine.stage()
        self.shapes = spec.shapes
        self.hashes: dict[str, bytes] = {}
        self._tied_head: bytes | None = None

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        expected = self.shapes.get(name, self.shapes.get(EMBEDDING) if name == LM_HEAD else None)
        if expected is None and not is_derived(name):
            raise WeightsError(f"the model has no tensor {name}")
        if expected is not None and shape != expected:
            raise WeightsError(
                f"tensor {name} has shape {list(shape)}; the model's has {list(expected)}"
            )

    def add(self, tensor: RawTensor) -> None:
        self.check(tensor.name, tensor.shape)
        if is_derived(tensor.name):
            return
        if not tensor.is_finite():
            raise WeightsError(f"tensor {tensor.name} holds NaN or infinity")
        digest = tensor.dtype.encode() + xxhash.xxh3_128_digest(tensor.data.data)
        if tensor.name in self.shapes:
            self.staged.add(tensor)
            self.hashes[tensor.name] = digest
        else:
            self._tied_head = digest

    def count_unseen(self, name: str, update: int) -> None:
        """For a tensor that went straight into the engine, so that only its name is known."""
        if name in self.shapes:
            self.hashes[name] = str(update).encode()

    def missing(self) -> list[str]:
        return [name for name in self.shapes if name not in self.hashes]

    def seal(self, *, partial: bool) -> str:
        """Check the tensors as a whole, and return their fingerprint."""
        if not self.hashes:
            raise WeightsError("no tensors were given")
        if not partial and (missing := self.missing()):
            count = f"{len(missing)} of {len(self.shapes)} tensors are missing"
            raise WeightsError(f"{count}: {', '.join(missing[:3])}{', ...' if missing[3:] else ''}")
        if self._tied_head not in (None, self.hashes.get(EMBEDDING)):
            raise WeightsError(
                f"tensor {LM_HEAD} differs from {EMBEDDING}, to which the model ties it"
            )
        return xxhash.xxh3_128_hexdigest(
            b"".join(n.encode() + self.hashes[n] for n in sorted(self.hashes))
        )


def is_derived(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies, which follow from the config."""
    return name.endswith("rotary_emb.inv_freq")
