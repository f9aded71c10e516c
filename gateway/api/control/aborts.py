"""Aborts by request id. They bypass the intent: every gateway hears one, acts, and replies with a count."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable

import orjson

from readiness.changes import Refused
from readiness.view import REDIS_ERRORS, FleetView


class AbortChannel:
    def __init__(self, view: FleetView, abort: Callable[[list[str]], Awaitable[int]]) -> None:
        self._view = view
        self._abort = abort
        self._inbox = f"aborted:{secrets.token_hex(8)}"
        self._calls: dict[str, asyncio.Queue[int]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        view.channels |= {"abort": self._on_call, self._inbox: self._on_reply}

    async def abort_everywhere(self, request_ids: list[str]) -> int:
        """How many requests were ended. No ids means all."""
        call, total = secrets.token_hex(8), 0
        replies = self._calls[call] = asyncio.Queue()
        try:
            gateways = await self._publish("abort", [self._inbox, call, request_ids])
            if not gateways or not self._view.trusted:
                raise Refused(
                    503, "Redis has just come back, so some gateways may have missed the abort"
                )
            async with asyncio.timeout(self._view.lease):
                for _ in range(gateways):
                    total += await replies.get()
        except TimeoutError as error:
            raise Refused(
                503, f"a gateway did not answer; the others aborted {total} requests"
            ) from error
        except REDIS_ERRORS as error:
            raise Refused(503, "Redis is unreachable") from error
        finally:
            del self._calls[call]
        return total

    def _on_call(self, message: bytes) -> None:
        task = asyncio.create_task(self._answer(*orjson.loads(message)))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, inbox: str, call: str, request_ids: list[str]) -> None:
        count = await self._abort(request_ids)
        with contextlib.suppress(*REDIS_ERRORS):  # the caller notices the missing reply
            await self._publish(inbox, [call, count])

    def _on_reply(self, message: bytes) -> None:
        call, count = orjson.loads(message)
        if call in self._calls:
            self._calls[call].put_nowait(count)

    async def _publish(self, channel: str, message: object) -> int:
        store = self._view.store
        return int(await store.redis.publish(store.channel_prefix + channel, orjson.dumps(message)))
