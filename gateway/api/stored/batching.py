"""One connection to Redis, on which the commands of many requests travel in batches.

A round trip through redis-py's pool costs nearly as much as a short request, and a batch shares
that cost. With one batch at a time, a gateway can't keep Redis from the fleet's heartbeats either.
"""

import asyncio
import hashlib
from collections import deque
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, ReadOnlyError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeout

from readiness.store import REDIS_ERRORS
from tidegate.runtime.tasks import run_in_background

Argument = bytes | str | int

_COMMANDS_PER_BATCH = 32


class _Call(NamedTuple):
    command: tuple[Argument, ...]
    reply: asyncio.Future[Any]


class BatchingClient:
    """A command may be sent twice, so each must be safe to repeat."""

    def __init__(self, redis: Redis, script: str) -> None:
        self.script_digest = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        self.failure: Exception | None = None  # of the last batch
        self._script = script
        self._pool = redis.connection_pool
        self._connection: AbstractConnection | None = None
        self._waiting: deque[_Call] = deque()
        self._is_sending = False

    @property
    def is_stalled(self) -> bool:
        """Whether a call would probably wait out the whole timeout."""
        return isinstance(self.failure, RedisTimeout)

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """The future raises one of `REDIS_ERRORS`."""
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(command, reply))
        if not self._is_sending:
            self._is_sending = True
            run_in_background(self._send_all())
        return reply

    async def _send_all(self) -> None:
        while self._waiting:
            count = min(len(self._waiting), _COMMANDS_PER_BATCH)
            batch = [self._waiting.popleft() for _ in range(count)]
            try:
                replies = await self._exchange_or_reconnect(batch)
                self.failure = None
            except Exception as error:
                self.failure = error.with_traceback(None)  # whose frames hold the batch
                batch += self._waiting  # which would each wait as long in turn
                self._waiting.clear()
                replies = [error] * len(batch)
            for call, reply in zip(batch, replies, strict=True):
                if call.reply.cancelled():
                    continue
                if isinstance(reply, Exception):
                    call.reply.set_exception(reply)
                else:
                    call.reply.set_result(reply)
        self._is_sending = False

    async def _exchange_or_reconnect(self, batch: list[_Call]) -> list[Any]:
        if self._connection:
            try:
                return await self._exchange(batch)
            except RedisTimeout:
                raise
            except REDIS_ERRORS:
                pass  # Redis has restarted or been replaced since the last batch
        return await self._exchange(batch)

    async def _exchange(self, batch: list[_Call]) -> list[Any]:
        try:
            connection = self._connection or await self._connect()
            commands = connection.pack_commands(call.command for call in batch)
            return await self._send_and_read(connection, commands, len(batch))
        except Exception:
            await self._disconnect()  # unread replies would reach the next batch
            raise

    async def _send_and_read(
        self, connection: AbstractConnection, commands: list[bytes], count: int
    ) -> list[Any]:
        """Under a timer of our own, since redis-py's starts a task for every send."""
        seconds = connection.socket_timeout
        assert seconds
        connection.socket_timeout = None
        try:
            async with asyncio.timeout(seconds) as timer:
                await connection.send_packed_command(commands, check_health=False)
                replies = [await _reply_or_refusal(connection)]
                while len(replies) < count:
                    timer.reschedule(asyncio.get_running_loop().time() + seconds)
                    replies.append(await _reply_or_refusal(connection))
                return replies
        except TimeoutError:
            raise RedisTimeout(f"no reply within {seconds:g} s") from None
        finally:
            connection.socket_timeout = seconds

    async def _connect(self) -> AbstractConnection:
        connection: AbstractConnection
        connection = await self._pool.get_connection()  # type: ignore[no-untyped-call]
        self._connection = connection
        await connection.send_command("SCRIPT", "LOAD", self._script)
        await connection.read_response()
        return connection

    async def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            await connection.disconnect(nowait=True)
            await self._pool.release(connection)


async def _reply_or_refusal(connection: AbstractConnection) -> Any:
    """A refusal is one command's alone, unless a new connection would cure it."""
    try:
        return await connection.read_response()
    except (NoScriptError, ReadOnlyError):
        raise
    except ResponseError as refusal:
        return refusal.with_traceback(None)
