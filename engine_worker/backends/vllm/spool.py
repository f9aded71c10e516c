"""The files from which vLLM loads weights.

vLLM checks nothing that it loads, and a trainer may rewrite its checkpoint at any time. So vLLM
reloads from a folder of ours, the spool, which holds the very bytes that were checked. It may also
reload from the boot files, if they have not changed.
"""

import itertools
import os
import shutil
import weakref
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import orjson
import xxhash

from engine_worker.checkpoints.files import tensor_files
from engine_worker.checkpoints.lora import Lora
from engine_worker.checkpoints.stored import Extent, StoredTensor, tensors_in
from engine_worker.checkpoints.tensor import (
    Bytes,
    IncomingTensor,
    RawTensor,
    TensorInfo,
    WeightsError,
)
from engine_worker.checkpoints.writing import DTYPE_CODES, file_header
from engine_worker.engines.buffers import Buffer, FileBuffer
from tidegate.runtime.threads import start_thread
from tidegate.transfer.handles import FileHandle

_SAMPLES = 3
_SAMPLE_BYTES = 4096
_FLOAT16_OVERFLOW = 65520


class Files:
    """A folder that vLLM can load."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, StoredTensor] = {}
        self.stamps: dict[Path, tuple[int, ...]] = {}  # of files that others can write

    def is_intact(self) -> bool:
        try:
            return all(_stamp(path) == stamp for path, stamp in self.stamps.items())
        except OSError:
            return False

    def read(self, name: str) -> RawTensor:
        tensor = self.tensors[name].incoming()
        data = np.concatenate([np.empty(0, np.uint8), *tensor.pieces])
        if not self.is_intact():
            raise WeightsError(f"{self.folder} has changed since vLLM loaded it")
        return RawTensor(name, tensor.dtype, tensor.shape, data)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def index_checkpoint(folder: Path) -> tuple[Files, str]:
    """A boot checkpoint's index and its fingerprint."""
    files = Files(folder.absolute())
    hashes = {}
    for path in tensor_files(files.folder):
        try:
            files.stamps[path] = _stamp(path)
            with path.open("rb") as file:
                for stored in tensors_in(path):
                    files.tensors[stored.name] = stored
                    hashes[stored.name] = _hash_of_samples(file, stored)
        except OSError as error:
            raise WeightsError(f"{path} is not a readable safetensors file: {error}") from error
    return files, xxhash.xxh3_128_hexdigest(b"".join(hashes[name] for name in sorted(hashes)))


def _hash_of_samples(file: IO[bytes], stored: StoredTensor) -> bytes:
    """A checkpoint may be huge, so its start, middle and end stand for each tensor."""
    digest = xxhash.xxh3_128(orjson.dumps([stored.name, stored.dtype, stored.shape]))
    ((_, begin, end),) = stored.extents
    size = min(_SAMPLE_BYTES, end - begin)
    for sample in range(_SAMPLES):
        offset = (end - begin - size) * sample // (_SAMPLES - 1)
        file.seek(begin + offset)
        digest.update(file.read(size))
    return digest.digest()


class Spool:
    """Stands for vLLM's weights in an update. Meets `WeightHolder`."""

    device = "cpu"  # where this process receives a broadcast

    def __init__(self, root: Path, boot: Files, names: Collection[str], dtype: str) -> None:
        self.boot = boot
        self.dtype = dtype
        self.numbers = {name: number for number, name in enumerate(names)}  # for file names
        self.live: Files | None = boot  # None while no files hold what vLLM does
        self.exported: Collection[str] = self.numbers
        self._root = root
        self._count = itertools.count()

    def hold(self, files: Files | None) -> None:
        self.live = files
        self.exported = self.numbers if files else ()

    def stage(self) -> "Spooled":
        return Spooled(self, self._root / str(next(self._count)))

    def export(self, name: str) -> RawTensor:
        live = self.live
        if not live:
            raise WeightsError("only vLLM holds these weights")
        return live.read(name)

    def load_adapter(self, lora: Lora) -> object:
        raise WeightsError("the vLLM sidecar serves no adapters")


class Spooled(Files):
    """Staged weights. Each tensor has its own file, which a later partial update can link to."""

    def __init__(self, spool: Spool, folder: Path) -> None:
        super().__init__(folder)
        self._spool = spool
        weakref.finalize(self, start_thread, lambda: shutil.rmtree(folder, ignore_errors=True))

    def lend(self, tensor: TensorInfo) -> Buffer:
        path = self._path(tensor.name)
        start = path.write_bytes(file_header([tensor]))
        code = DTYPE_CODES[tensor.dtype]
        extent = Extent(path, start, start + tensor.size)
        self.tensors[tensor.name] = StoredTensor(tensor.name, code, tensor.shape, (extent,))
        return FileBuffer(tensor, FileHandle(str(path)), offset=start)

    def prepare(self) -> None:
        if self._spool.dtype == "float16":
            for stored in self.tensors.values():
                _check_fits_float16(stored.incoming())
        live = self._spool.live
        for name in self._spool.numbers.keys() - self.tensors.keys():
            if not live:
                raise WeightsError(
                    "only vLLM holds the live weights, so an update must cover every tensor"
                )
            if isinstance(live, Spooled):
                (extent,) = live.tensors[name].extents
                linked = extent._replace(path=self._path(name))
                os.link(extent.path, linked.path)
                self.tensors[name] = replace(live.tensors[name], extents=(linked,))
            else:
                tensor = live.read(name)
                self.lend(tensor).write(0, tensor.data)

    def commit(self) -> None:
        self._spool.hold(self)

    def _path(self, name: str) -> Path:
        self.folder.mkdir(exist_ok=True)
        return self.folder / f"{self._spool.numbers[name]:06}.safetensors"


def _check_fits_float16(tensor: IncomingTensor) -> None:
    if tensor.dtype == "float16":
        return
    if any(_overflows_float16(tensor.dtype, piece) for piece in tensor.pieces):
        raise WeightsError(f"tensor {tensor.name} holds values beyond the range of float16")


def _overflows_float16(dtype: str, piece: Bytes) -> bool:
    # The high half of a float32 is a bfloat16, and magnitudes sort as their bits do.
    limit = int(np.float32(_FLOAT16_OVERFLOW).view("<u4"))
    if dtype == "bfloat16":
        return int((piece.view("<u2") & 0x7FFF).max()) << 16 >= limit
    return int((piece.view("<u4") & 0x7FFF_FFFF).max()) >= limit
