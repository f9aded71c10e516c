"""How one gateway has every other read the splits again, and learns that they have."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio
import orjson

from readiness.refusals import Unavailable
from readiness.store import REDIS_ERRORS, Store
from readiness.view import Channels, FleetView
from tidegate.runtime.tasks import run_in_background

# Each gateway process listens on one channel whose name begins so, in each of its fleets.
_INBOX = "routes:"


class RollCall:
    def __init__(self, views: Sequence[FleetView], read_again: Callable[[], Awaitable[None]]):
        self._views = views
        self._read_again = read_again
        self._inbox = _INBOX + secrets.token_hex(8)
        self._answers: dict[str, asyncio.Queue[str]] = {}  # the inboxes that answer, by call

    def channels(self, store: Store) -> Channels:
        return {self._inbox: partial(self._on_message, store)}

    async def until_all_have_read(self) -> None:
        """A gateway that exits meanwhile isn't waited for. Raises Unavailable, or as Redis does."""
        call = secrets.token_hex(8)
        answers = self._answers[call] = asyncio.Queue()
        answered = {self._inbox}
        view = self._views[0]
        deadline = anyio.current_time() + view.lease
        try:
            while missing := await self._listening(but=answered):
                if anyio.current_time() > deadline:
                    raise Unavailable(
                        f"the change is recorded, but {len(missing)} of the gateways did not "
                        "answer, and may not follow it yet",
                        "not_confirmed",
                    )
                for inbox, store in missing.items():
                    await store.publish(inbox, orjson.dumps(["read", call, self._inbox]))
                with anyio.move_on_after(view.heartbeat):
                    while not answered.issuperset(missing):
                        answered.add(await answers.get())
        finally:
            del self._answers[call]

    async def _listening(self, but: set[str]) -> dict[str, Store]:
        """The gateways' inboxes, each with a fleet in which it is heard."""
        stores: dict[str, Store] = {}
        for view in self._views:
            stores |= dict.fromkeys(await view.store.channels_beginning(_INBOX), view.store)
        return {inbox: store for inbox, store in stores.items() if inbox not in but}

    def _on_message(self, store: Store, message: bytes) -> None:
        kind, call, sender = orjson.loads(message)
        if kind == "read":
            run_in_background(self._answer(store, call, sender))
        elif call in self._answers:
            self._answers[call].put_nowait(sender)

    async def _answer(self, store: Store, call: str, inbox: str) -> None:
        with contextlib.suppress(*REDIS_ERRORS):  # the caller asks again
            await self._read_again()
            await store.publish(inbox, orjson.dumps(["done", call, self._inbox]))
