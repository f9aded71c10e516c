"""A trainer's hold on one episode."""

import asyncio
import logging
from types import TracebackType
from typing import Any, Self

from tidegate.runtime.episode_ids import without_episode_ids
from tidegate.runtime.threads import in_thread, start_thread
from tidegate.trainer.control import ControlClient, FleetError

log = logging.getLogger("tidegate.trainer")


def _hide_ids(record: logging.LogRecord) -> bool:
    """httpx logs the URL of each call, the agent's too if that runs in this process."""
    message = record.getMessage()
    if (hidden := without_episode_ids(message)) != message:
        record.msg = hidden
        record.args = ()
    return True


class Episode:
    """It begins at `with` or `async with`, or else at the first use of its id or URL.

    Its methods raise FleetError. The `async` forms never block the event loop.
    """

    def __init__(self, control: ControlClient, terms: dict[str, Any]) -> None:
        self._control = control
        self._terms = terms
        self._id: str | None = None
        logging.getLogger("httpx").addFilter(_hide_ids)

    @property
    def id(self) -> str:
        """A secret: whoever has it can call the model."""
        if self._id is None:
            # A repeated call leaves at worst an empty episode, which ends by itself.
            self._id = str(self._control.post("/episodes", self._terms, repeatable=True)["id"])
        return self._id

    @property
    def base_url(self) -> str:
        """For the agent's client, OpenAI's or Anthropic's. It starts with the trainer's own URL."""
        return f"{str(self._control.url).rstrip('/')}/episodes/{self.id}/v1"

    def read(self, *, keep_retried: bool = False) -> dict[str, Any]:
        """All that `GET /episodes/<id>` gives."""
        query = "?keep_retried=true" if keep_retried else ""
        return self._control.get(f"/episodes/{self.id}{query}")

    def trajectories(self, *, keep_retried: bool = False) -> list[dict[str, Any]]:
        return list(self.read(keep_retried=keep_retried)["trajectories"])

    def close(self) -> None:
        """End it, and abort its running calls. It can't be read afterwards."""
        if self._id is None:
            return
        try:
            self._control.delete(f"/episodes/{self._id}")
        except FleetError as error:
            if error.code != "episode_not_found":
                raise

    async def aread(self, *, keep_retried: bool = False) -> dict[str, Any]:
        return await in_thread(lambda: self.read(keep_retried=keep_retried))

    async def atrajectories(self, *, keep_retried: bool = False) -> list[dict[str, Any]]:
        return await in_thread(lambda: self.trajectories(keep_retried=keep_retried))

    async def aclose(self) -> None:
        await in_thread(self.close)

    def __enter__(self) -> Self:
        _ = self.id
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._close_or_warn()

    async def __aenter__(self) -> Self:
        beginning = start_thread(self.__enter__)
        try:
            return await asyncio.wrap_future(beginning)
        except asyncio.CancelledError:
            beginning.add_done_callback(lambda _: start_thread(self._close_or_warn))
            raise

    async def __aexit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        await in_thread(self._close_or_warn)

    def _close_or_warn(self) -> None:
        """An error here would cost the trainer what it has read, or hide its own error."""
        try:
            self.close()
        except FleetError as error:
            log.warning("an episode may be left to end by itself: %s", error)
