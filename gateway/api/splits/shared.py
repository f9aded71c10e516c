"""A gateway's own table of splits, and the loop that keeps it, Redis and the disk in step.

Requests read only this table. It merges whatever it finds, and writes back whatever Redis lacks.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from gateway.api.catalogs import Catalogs
from gateway.api.fleet import Fleet
from gateway.api.splits.choosing import SideChooser
from gateway.api.splits.file import beside, read_table, write_table
from gateway.api.splits.metrics import SplitMetrics
from gateway.api.splits.roll_call import RollCall
from gateway.api.splits.store import SplitStore
from gateway.api.splits.table import SplitTable
from readiness.records import FormatError
from readiness.refusals import Incomplete, Unavailable
from readiness.store import REDIS_ERRORS, explain
from tidegate.runtime.lifetime import Fatal

log = logging.getLogger("tidegate.control")

Change = Callable[[SplitTable, int], SplitTable]  # is given the time; it may raise


class SharedSplits:
    def __init__(
        self, fleets: Mapping[str, Fleet], catalogs: Catalogs, metrics: SplitMetrics
    ) -> None:
        """Raises Fatal if a file can't be read."""
        self.table = SplitTable()
        self.metrics = metrics
        self._catalogs = catalogs
        self._views = [fleet.view for fleet in fleets.values()]
        names = {*fleets, *filter(None, (fleet.settings.routes_name for fleet in fleets.values()))}
        self._store = SplitStore(self._views[0].store.redis, sorted(names))
        self._lock = asyncio.Lock()
        self._roll_call = RollCall(self._views, self._catch_up)
        for fleet in fleets.values():
            fleet.channels |= self._roll_call.channels(fleet.view.store)
        state_files = [fleet.settings.state_file for fleet in fleets.values()]
        self._files = [beside(Path(each)) for each in state_files if each]
        self._written = self.table
        self._file_error: str | None = None
        for path in self._files:
            try:
                self._adopt(self.table.merged(read_table(path)))
            except (FormatError, OSError) as error:
                raise Fatal(f"{error}; remove it to start without routes") from error

    async def follow(self) -> None:
        view = self._views[0]
        await self._refresh()
        await view.refresh()  # by when it listens, and so hears of each later change
        while True:
            await self._refresh()
            await asyncio.sleep(view.heartbeat)

    async def _refresh(self) -> None:
        """Without Redis, the table stays as it is. The fleets' views say what is wrong."""
        with contextlib.suppress(*REDIS_ERRORS):
            await self._bring_in_step()

    async def record(self, change: Change) -> SplitTable:
        """Returns once every gateway follows it. Raises ControlError, or as `change` does."""
        view = self._views[0]
        # After Redis has lost data, others may yet write routes back, and may not be listening.
        if not any(each.trusted for each in self._views):
            cause = view.redis_error or "waiting one lease for every gateway to reach Redis"
            raise Unavailable(f"routes can't be changed yet: {cause}", "starting")
        try:
            table = await self._bring_in_step(change)
            await self._roll_call.until_all_have_read()
        except REDIS_ERRORS as error:
            message = "Redis has failed, so the change may not have been recorded"
            raise Unavailable(f"{message}: {explain(error)}") from error
        if self._file_error:
            message = f"the change has been made, but a restart would undo it: {self._file_error}"
            raise Incomplete(message, "state_not_kept")
        return table

    async def _catch_up(self) -> None:
        """A new side may be an adapter whose load has only just returned on another gateway."""
        await self._catalogs.find_new_adapters(self._catalogs.of_the_gateway())
        await self._bring_in_step()

    async def _bring_in_step(self, change: Change | None = None) -> SplitTable:
        async with self._lock:
            while True:
                copies = await self._store.read(self.table)
                table = self.table
                for copy in copies.tables:
                    table = table.merged(copy)
                self._adopt(table)
                if change:
                    table = change(table, copies.now)
                if await self._store.write(table, over=copies):
                    break
            self._adopt(table)
            await self._write_files()
            return table

    def _adopt(self, table: SplitTable) -> None:
        if table is self.table:
            return
        for name in sorted({*table.live, *self.table.live}):
            split = table.by_name[name]
            if split != self.table.by_name.get(name):
                weights = {side.model: side.weight for side in split.sides}
                log.info("route", extra={"fields": {"name": name, "models": weights or None}})
        self.table = table
        self._catalogs.set_splits({name: SideChooser(each) for name, each in table.live.items()})
        self.metrics.begin_at_zero(table.live.values())

    async def _write_files(self) -> None:
        if self._written is self.table:
            return
        errors = []
        for path in self._files:
            try:
                await asyncio.to_thread(write_table, path, self.table)
            except (OSError, FormatError) as error:
                errors.append(f"can't write {path}: {error}")
        if errors and not self._file_error:
            log.error("can't write the routes", extra={"fields": {"cause": errors[0]}})
        self._file_error = errors[0] if errors else None
        if not errors:
            self._written = self.table
