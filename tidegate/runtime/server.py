"""Serves an ASGI application with Hypercorn's HTTP/1.1 code, on connections of our own."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.types import ASGIApp

from tidegate.runtime.acceptor import Acceptor
from tidegate.runtime.clients import Clients, Deadlines
from tidegate.runtime.connection import Connection, ConnectionContext
from tidegate.runtime.delivery import probe_silent_peers
from tidegate.runtime.http1 import Http1Server, check_private_names, hypercorn_config
from tidegate.runtime.idle_memory import return_memory_when_idle
from tidegate.runtime.pacing import Pacer


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    *,
    max_unsent_bytes: int,
    max_stall_seconds: float,
    max_head_seconds: float = 60,
    may_accept: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Clients]:
    """Serve `app` inside the block. The caller drains before it leaves; what is still open is cut.

    While `may_accept` says no, new connections are left to other processes that share `listener`.
    """
    config = hypercorn_config()
    loop = asyncio.get_running_loop()
    wrapped_app = ASGIWrapper(cast(Any, app))
    context = WorkerContext(max_requests=None)
    check_private_names(config, context)
    clients = Clients(Deadlines(head_seconds=max_head_seconds, stall_seconds=max_stall_seconds))
    shared = ConnectionContext(
        open=clients.open,
        keeps_alive=clients.keeps_alive,
        max_unsent_bytes=max_unsent_bytes,
        get_pacer=Pacer(),
        other_pacer=Pacer(),
    )
    # The loop holds tasks only weakly, so each connection's task is kept alive here.
    tasks: set[asyncio.Task[Any]] = set()

    async def serve_one(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if writer.transport.is_closing():
            return
        connection = cast(Connection, writer.transport.get_protocol())
        task = cast(asyncio.Task[Any], asyncio.current_task())
        tasks.add(task)
        try:
            await Http1Server(
                connection,
                app=wrapped_app,
                loop=loop,
                config=config,
                context=context,
                state={"connection": connection},
                reader=reader,
                writer=writer,
            )
        finally:
            tasks.discard(task)

    probe_silent_peers(listener, max_stall_seconds)
    acceptor = Acceptor(listener, lambda: Connection(serve_one, shared), clients, may_accept)
    enforcing = asyncio.create_task(clients.enforce_deadlines())
    returning_memory = asyncio.create_task(return_memory_when_idle())
    try:
        yield clients
    finally:
        enforcing.cancel()
        returning_memory.cancel()
        acceptor.close()
        for connection in list(clients.open):
            connection.transport.close()
        if tasks:
            await asyncio.wait(tasks, timeout=1)
