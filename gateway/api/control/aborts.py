"""Aborts by request id. They bypass the intent: every gateway hears, acts, and sends a count."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable

import orjson

from readiness.refusals import Unavailable
from readiness.store import GATEWAY_INBOX, REDIS_ERRORS, explain
from readiness.view import Channels, FleetView
from tidegate.runtime.tasks import run_in_background


class AbortChannel:
    def __init__(self, view: FleetView, abort_own: Callable[[list[str]], Awaitable[int]]) -> None:
        self._view = view
        self._abort_own = abort_own
        self._inbox = f"{GATEWAY_INBOX}{secrets.token_hex(8)}"
        self._replies: dict[str, asyncio.Queue[int]] = {}  # by call
        self.channels: Channels = {"abort": self._on_call, self._inbox: self._on_reply}

    async def abort_everywhere(self, request_ids: list[str]) -> int:
        """How many requests were ended. No ids means all."""
        call = secrets.token_hex(8)
        self._replies[call] = asyncio.Queue()
        total = 0
        try:
            message = orjson.dumps([self._inbox, call, request_ids])
            gateways = await self._view.store.count_gateways()
            await self._view.store.publish("abort", message)
            if not gateways or not self._view.trusted:
                cause = "Redis has just come back, so some gateways may have missed the abort"
                raise Unavailable(cause)
            async with asyncio.timeout(self._view.lease):
                for _ in range(gateways):
                    total += await self._replies[call].get()
        except TimeoutError as error:
            cause = f"a gateway did not answer; the others aborted {total} requests"
            raise Unavailable(cause) from error
        except REDIS_ERRORS as error:
            raise Unavailable(f"Redis has failed: {explain(error)}") from error
        finally:
            del self._replies[call]
        return total

    def _on_call(self, message: bytes) -> None:
        inbox, call, request_ids = orjson.loads(message)
        run_in_background(self._answer(inbox, call, request_ids))

    async def _answer(self, inbox: str, call: str, request_ids: list[str]) -> None:
        count = await self._abort_own(request_ids)
        with contextlib.suppress(*REDIS_ERRORS):  # the caller notices the missing reply
            await self._view.store.publish(inbox, orjson.dumps([call, count]))

    def _on_reply(self, message: bytes) -> None:
        call, count = orjson.loads(message)
        if call in self._replies:
            self._replies[call].put_nowait(count)
