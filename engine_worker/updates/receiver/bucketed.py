"""Receiving the bucket format, which tidegate/transfer/buckets.py describes."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import orjson
import torch
from pydantic import TypeAdapter
from torch import Tensor

from engine_worker.checkpoints.tensor import TensorInfo, WeightsError
from engine_worker.updates.receiver.digest import Digest
from engine_worker.updates.receiver.messages import Filled, News, Order
from engine_worker.updates.receiver.parent import Parent
from engine_worker.updates.receiver.targets import Target, wait_for_copies
from tidegate.transfer import buckets, group
from tidegate.transfer.buckets import Contents, Invitation, Piece, Route
from tidegate.transfer.handles import FileHandle
from tidegate.transfer.memory import gpu_id, open_memory, read_mark
from tidegate.transfer.routes import describe_device

_CONTENTS = TypeAdapter(Contents)


class BucketReceiver:
    def __init__(self, parent: Parent, store: Any) -> None:
        self._parent = parent
        self._store = store
        self._group: Any = None
        # Of the tensors whose last piece is still to come.
        self._targets: dict[str, Target] = {}
        self._digests: dict[str, Digest] = {}
        self._arrived: queue.SimpleQueue[Contents | Exception] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._checking_thread = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(1,)
        )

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
            self._borrow_for(contents.pieces, order)
            self._stage(self._bucket(number), contents)
            self._store.add(buckets.staged_key(number), 1)
            if contents.last:
                break

    def end_update(self) -> None:
        """The buckets are kept for the next one."""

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
        """The checks run beside the copying. One that fails rolls back whatever was copied."""
        checking = self._checking_thread.submit(self._check, bucket, contents)
        for piece in contents.pieces:
            self._targets[piece.name].append(piece.within(bucket))
        wait_for_copies(self._parent.device)
        checking.result()
        self._report_filled()

    def _check(self, bucket: Tensor, contents: Contents) -> None:
        pieces = contents.pieces
        extremes = []
        sums = []
        for piece in pieces:
            sums.append(buckets.checksum(bucket, piece))
            extremes.append(self._targets[piece.name].measure(piece.within(bucket)))
        # Each wait for a GPU that is shared with the steps costs a time slice, so there are few.
        ranges = torch.stack(extremes).tolist()
        checksums = torch.stack(sums).tolist()

        for piece, sent, found in zip(pieces, contents.checksums, checksums, strict=True):
            if sent != found:
                raise WeightsError(f"tensor {piece.name} was damaged on its way")
            self._digests[piece.name].add(piece.within(bucket), found)
        for piece, (low, high) in zip(pieces, ranges, strict=True):
            self._targets[piece.name].check(low, high)

    def _borrow_for(self, pieces: tuple[Piece, ...], order: Order) -> None:
        """Only a bucket's first piece can go on with a tensor that has begun."""
        new = pieces[1:] if pieces[0].name in self._targets else pieces
        tensors = [TensorInfo(piece.name, piece.dtype, piece.shape) for piece in new]
        self._targets |= {target.tensor.name: target for target in self._parent.borrow(tensors)}
        self._digests |= {each.name: Digest(exact=each.name in order.compared) for each in new}

    def _report_filled(self) -> None:
        filled = []
        for name, target in list(self._targets.items()):
            if target.written == target.tensor.size:
                del self._targets[name]
                filled.append(Filled(target.tensor, self._digests.pop(name).hex()))
        self._parent.tell(News(filled=tuple(filled)))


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
