"""Receiving the bucket format, which tidegate/transfer/buckets.py describes."""

import itertools
import queue
import threading
from dataclasses import dataclass, replace
from typing import Any

import orjson
import torch
from pydantic import TypeAdapter
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.engines.torch.parameters.filling import check_range, copy_values
from engine_worker.updates.sources.receiver.messages import Filled, News, Order
from engine_worker.updates.sources.receiver.parent import Parent
from tidegate.transfer import buckets, group
from tidegate.transfer.buckets import Contents, Invitation, Piece, Route
from tidegate.transfer.handles import FileHandle
from tidegate.transfer.memory import gpu_id, open_memory, read_mark
from tidegate.transfer.routes import describe_device

_CONTENTS = TypeAdapter(Contents)


@dataclass(slots=True)
class _Arriving:
    """A tensor whose last piece is still to come."""

    tensor: TensorInfo
    target: Tensor | None
    received: int = 0
    checksum: int = 0


class BucketReceiver:
    def __init__(self, parent: Parent, store: Any) -> None:
        self._parent = parent
        self._store = store
        self._group: Any = None
        self._arriving: dict[str, _Arriving] = {}
        self._arrived: queue.SimpleQueue[Contents | Exception] = queue.SimpleQueue()
        self._numbers = itertools.count()

        invitation = TypeAdapter(Invitation).validate_json(store.get(buckets.INVITATION_KEY))
        memory = None
        answer = describe_device(parent.device)
        try:
            memory = _open_trainers_memory(invitation, parent.device)
            answer = replace(answer, shares_memory=memory is not None)
        except (OSError, RuntimeError) as error:
            answer = replace(answer, sharing_error=str(error))
        store.set(buckets.answer_key(parent.place.rank), orjson.dumps(answer))
        route = TypeAdapter(Route).validate_json(store.get(buckets.ROUTE_KEY))
        if memory is None:
            device = parent.device if route.backend == "nccl" else torch.device("cpu")
            size = buckets.BUCKETS * invitation.bucket_size
            memory = torch.empty(size, dtype=torch.uint8, device=device)
            self._join(route, device)
        self._buckets = torch.split(memory, invitation.bucket_size)
        threading.Thread(target=self._receive_buckets, daemon=True).start()

    def receive(self, order: Order) -> None:
        for number in self._numbers:
            contents = self._arrived.get()
            if isinstance(contents, Exception):
                raise contents
            self._stage(self._bucket(number), contents)
            self._store.add(buckets.staged_key(number), 1)
            if contents.last:
                break
        self._arriving.clear()  # the worker knows if one was left unfinished

    def _join(self, route: Route, device: torch.device) -> None:
        place = self._parent.place
        rank = route.ranks.index(place.rank) + 1
        address = group.address_towards(place.host, place.port)
        store = group.connect(place.host, place.port)
        self._group = group.join(store, rank, len(route.ranks) + 1, route.backend, address)
        group.broadcast(self._group, torch.empty(1, dtype=torch.uint8, device=device))  # a trial

    def _bucket(self, number: int) -> Tensor:
        return self._buckets[number % buckets.BUCKETS]

    def _receive_buckets(self) -> None:
        """On a thread, so that one bucket arrives while the other is staged.

        The trainer describes a bucket only after we have staged the last one in its place.
        """
        place = self._parent.place
        try:
            store = group.connect(place.host, place.port)
            for number in itertools.count():
                contents = _CONTENTS.validate_json(store.get(buckets.contents_key(number)))
                if self._group is not None:
                    group.broadcast(self._group, self._bucket(number)[: contents.size])
                self._arrived.put(contents)
        except Exception as error:
            self._arrived.put(error)

    def _stage(self, bucket: Tensor, contents: Contents) -> None:
        pieces = contents.pieces
        self._borrow_for(pieces)
        # Each wait for a GPU that is shared with the steps costs a time slice. So all the work is
        # queued first, and the checks follow. A failed one rolls back whatever was copied.
        extremes = torch.stack([self._copy(bucket, piece) for piece in pieces]).tolist()
        checksums = buckets.checksums(bucket, pieces)

        filled = []
        for piece, sent, found, (low, high) in zip(
            pieces, contents.checksums, checksums, extremes, strict=True
        ):
            if sent != found:
                raise WeightsError(f"tensor {piece.name} was damaged on its way")
            arriving = self._arriving[piece.name]
            stored = (
                getattr(torch, piece.dtype) if arriving.target is None else arriving.target.dtype
            )
            check_range(piece.name, low, high, stored)
            arriving.received += piece.size
            arriving.checksum = (arriving.checksum + found) % 2**64
            if arriving.received == arriving.tensor.size:
                del self._arriving[piece.name]
                filled.append(Filled(arriving.tensor, f"{arriving.checksum:016x}"))
        self._parent.tell(News(filled=tuple(filled)))

    def _borrow_for(self, pieces: tuple[Piece, ...]) -> None:
        """Only a bucket's first piece can go on with a tensor that has begun."""
        new = pieces[1:] if pieces[0].name in self._arriving else pieces
        tensors = [TensorInfo(piece.name, piece.dtype, piece.shape) for piece in new]
        for tensor, target in zip(tensors, self._parent.borrow(tensors), strict=True):
            self._arriving[tensor.name] = _Arriving(tensor, target)

    def _copy(self, bucket: Tensor, piece: Piece) -> Tensor:
        arriving = self._arriving[piece.name]
        values = bucket[piece.offset : piece.offset + piece.size].view(getattr(torch, piece.dtype))
        return copy_values(values, arriving.target, arriving.received)


def _open_trainers_memory(invitation: Invitation, device: torch.device) -> Tensor | None:
    """None unless the buckets prove to be within this process's reach."""
    handle = invitation.memory
    if isinstance(handle, FileHandle):
        is_near = handle.is_memory_file()
    else:
        is_near = handle is not None and handle.gpu == gpu_id(device)
    if not handle or not is_near:
        return None
    memory = open_memory(handle, device)
    return memory if read_mark(memory) == invitation.mark else None
