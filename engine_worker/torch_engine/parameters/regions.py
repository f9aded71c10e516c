"""Shared host memory for one update, handed out in regions that are freed one by one."""

import mmap
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tidegate.transfer.handles import MemoryFile


class Region(NamedTuple):
    offset: int  # in the file
    data: Tensor


class Regions:
    """A region lives as long as any tensor that is a view of it, and may outlive this object.

    Without that, one small tensor that a partial update leaves in place would keep a whole earlier
    model in memory.
    """

    def __init__(self, total_size: int, count: int) -> None:
        """The file has room for `count` regions, of `total_size` bytes together."""
        size = total_size + count * mmap.PAGESIZE
        self._file = MemoryFile(size)
        self.handle = self._file.handle
        self._mapping = mmap.mmap(self._file.descriptor, size)
        self._used = 0

    def allocate(self, size: int) -> Region:
        offset = self._used
        whole_pages = size + -size % mmap.PAGESIZE
        self._used += whole_pages
        array = np.frombuffer(self._mapping, np.uint8, size, offset)
        weakref.finalize(array, self._file.free, offset, whole_pages).atexit = False
        return Region(offset, torch.from_numpy(array))
