"""The Redis that `tidegate serve` starts for itself when it is given none."""

import logging
import shutil

from gateway.cli.supervisor import Child, Supervisor, python_module
from tidegate.runtime.listener import listen

log = logging.getLogger("tidegate.serve")


def start_private_redis(supervisor: Supervisor) -> str:
    """Returns its URL, without waiting for it to answer."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program:
        return _start_installed(supervisor, program)
    return _start_embedded(supervisor)


def _start_installed(supervisor: Supervisor, program: str) -> str:
    # Whoever can write to Redis can steer the fleet, and every user of the machine can reach a TCP
    # port. So it listens only on a socket in the supervisor's private folder.
    socket_path = supervisor.folder / "redis.sock"
    options = {
        "--port": "0",
        "--unixsocket": str(socket_path),
        "--save": "",
        "--dir": str(supervisor.folder),
        "--logfile": str(supervisor.folder / "redis.log"),
    }
    command = [program]
    for name, value in options.items():
        command += [name, value]
    supervisor.start(Child("redis", command))
    url = f"unix://{socket_path}"
    log.info("started a private Redis", extra={"fields": {"url": url}})
    return url


def _start_embedded(supervisor: Supervisor) -> str:
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    supervisor.start(Child("redis", python_module("gateway.cli.embedded_redis", str(port))))
    url = f"redis://127.0.0.1:{port}"
    log.warning(
        "no redis-server or valkey-server is on PATH; using an embedded one (fakeredis)",
        extra={"fields": {"url": url}},
    )
    return url
