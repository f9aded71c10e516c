"""The least that a push over gloo could cost: one broadcast, between buffers that exist already.

Run as a module, this is the receiving process.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch

from loadtest.harness.processes import clean_environment, free_port
from tidegate.transfer import group

_HOST = "127.0.0.1"


@contextlib.contextmanager
def bare_broadcast(size: int) -> Iterator[Callable[[], None]]:
    """Yields a function that sends `size` bytes, and returns when they have arrived."""
    port = free_port()
    command = [sys.executable, "-m", __name__, str(port), str(size)]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE) as receiver:
        try:
            members = group.join(group.connect(_HOST, port), 0, 2, "gloo", _HOST)
            data = torch.ones(size, dtype=torch.uint8)

            def send() -> None:
                assert receiver.stdout
                group.broadcast(members, data)
                receiver.stdout.readline()

            yield send
        finally:
            receiver.kill()


def _receive(port: int, size: int) -> None:
    store = group.host_store(group.listen(_HOST, port), world_size=2)
    members = group.join(store, 1, 2, "gloo", _HOST)
    data = torch.zeros(size, dtype=torch.uint8)
    while True:
        group.broadcast(members, data)
        print(flush=True)


if __name__ == "__main__":
    _receive(port=int(sys.argv[1]), size=int(sys.argv[2]))
