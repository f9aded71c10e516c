"""Broadcasts by gloo with nothing else to them, for a push to be compared with.

Run as a module, this is the receiving process.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator

import orjson
import torch

from loadtest.harness.processes import clean_environment, free_port
from tidegate.runtime.threads import return_freed_memory
from tidegate.transfer import group

_HOST = "127.0.0.1"


@contextlib.contextmanager
def bare_broadcast(sizes: list[int], *, reuse: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that sends tensors of these many bytes, and waits until they have arrived.

    With `reuse`, the receiver overwrites the same tensors each time. Without, it takes new memory
    for them, as it must if its old weights are to serve meanwhile.
    """
    port = free_port()
    command = [sys.executable, "-m", __name__, orjson.dumps([port, sizes, reuse]).decode()]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE) as receiver:
        try:
            members = group.join(group.connect(_HOST, port), 0, 2, "gloo", _HOST)
            tensors = [torch.ones(size, dtype=torch.uint8) for size in sizes]

            def send() -> None:
                assert receiver.stdout
                for data in tensors:
                    group.broadcast(members, data)
                receiver.stdout.readline()

            yield send
        finally:
            receiver.kill()


def _receive(port: int, sizes: list[int], reuse: bool) -> None:
    store = group.host_store(group.listen(_HOST, port), world_size=2)
    members = group.join(store, 1, 2, "gloo", _HOST)
    tensors: list[torch.Tensor] = []
    while True:
        tensors = tensors or [torch.empty(size, dtype=torch.uint8) for size in sizes]
        for data in tensors:
            group.broadcast(members, data)
        print(flush=True)
        if not reuse:
            tensors.clear()
            return_freed_memory()


if __name__ == "__main__":
    _receive(*orjson.loads(sys.argv[1]))
