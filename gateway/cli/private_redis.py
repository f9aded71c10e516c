"""The Redis that `tidegate serve` starts for itself when it is given none."""

import logging
import shutil
from pathlib import Path

from gateway.cli.supervisor import Child, Supervisor, python_module

log = logging.getLogger("tidegate.serve")


def start_private_redis(supervisor: Supervisor) -> str:
    """Returns its URL, without waiting for it to answer."""
    # Whoever can write to Redis can steer the fleet, and every user of the machine can reach a TCP
    # port. So it listens only on a socket in the supervisor's private folder.
    socket_path = supervisor.folder / "redis.sock"
    url = f"unix://{socket_path}"
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program:
        supervisor.start(Child("redis", _server_command(program, socket_path)))
        log.info("started a private Redis", extra={"fields": {"url": url}})
    else:
        command = python_module("gateway.cli.embedded_redis", str(socket_path))
        supervisor.start(Child("redis", command))
        log.warning(
            "no redis-server or valkey-server is on PATH; using an embedded one (fakeredis)",
            extra={"fields": {"url": url}},
        )
    return url


def _server_command(program: str, socket_path: Path) -> list[str]:
    options = {
        "--port": "0",
        "--unixsocket": str(socket_path),
        "--save": "",
        "--dir": str(socket_path.parent),
        "--logfile": str(socket_path.with_name("redis.log")),
    }
    command = [program]
    for name, value in options.items():
        command += [name, value]
    return command
