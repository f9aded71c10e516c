"""Pushing to a fleet that has 0.1.0's processes: each part lists its tensors, then sends each."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tidegate.trainer.session import Session
from tidegate.transfer import group
from tidegate.transfer.buckets import Backend


class ListSender:
    def __init__(
        self, session: Session, backend: Backend, device: torch.device, part_size: int
    ) -> None:
        self.session = session
        self._backend = backend
        self._device = device if backend == "nccl" else torch.device("cpu")
        self._part_size = part_size

    def form_group(self, update_id: int) -> None:
        session = self.session
        call = session.invite(update_id, self._backend)
        session.join(call, session.workers + 1, self._backend)
        session.group_id = call.result()["group_id"]

    def send(self, update_id: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        part: list[tuple[str, Tensor]] = []
        size = 0
        for name, tensor in tensors:
            part.append((name, tensor.detach().to(self._device, copy=True)))
            size += tensor.nbytes
            if size >= self._part_size:
                self._send_part(update_id, part)
                part = []
                size = 0
        if part:
            self._send_part(update_id, part)

    def _send_part(self, update_id: int, part: list[tuple[str, Tensor]]) -> None:
        data = [group.as_bytes(tensor) for _, tensor in part]
        update_info: dict[str, Any] = {
            "names": [name for name, _ in part],
            "dtype_names": [group.dtype_name(tensor.dtype) for _, tensor in part],
            "shapes": [list(tensor.shape) for _, tensor in part],
            "checksums": [group.checksum(each) for each in data],
        }
        call = self.session.announce(update_id, update_info)
        self.session.result_of(self.session.start_broadcasts(data), call)
        call.result()
