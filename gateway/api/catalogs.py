"""The catalog that a call gets: one fleet's, or that of all. Each lasts until a fleet changes."""

import asyncio
import logging
from collections.abc import Mapping

from gateway.api.fleet import Fleet
from gateway.api.validation.catalog import Catalog, Chooser
from gateway.api.validation.directory import Directory
from gateway.settings import GatewaySettings
from gateway.valid_request import ValidRequest

log = logging.getLogger("tidegate.gateway")

_REFRESH_SECONDS = 2


class Catalogs:
    def __init__(self, settings: GatewaySettings, fleets: Mapping[str, Fleet]) -> None:
        self._settings = settings
        self._fleets = fleets
        self._splits: Mapping[str, Chooser] = {}
        self._by_fleet: dict[str, Catalog] = {}
        self._conflicts: dict[str, list[str]] = {}
        self.directory = Directory({})
        self._renew()
        for fleet in fleets.values():
            fleet.on_change = self._renew

    def of(self, fleet: Fleet | None) -> Catalog:
        """None is for all of several fleets. Raises ApiError if `fleet` has no model yet."""
        if not fleet:
            return self._of_all
        if fleet.name not in self._by_fleet:
            self._by_fleet[fleet.name] = Catalog(
                {fleet.name: fleet.workers.served_model()},
                fleet.settings,
                ready=self._of_all.ready & {fleet.name},
                splits=self._splits,
            )
        return self._by_fleet[fleet.name]

    def of_the_gateway(self) -> Catalog:
        """With a directory, even if there is one fleet or it has no model yet."""
        return self._of_all

    def set_splits(self, splits: Mapping[str, Chooser]) -> None:
        self._splits = splits
        self._renew()

    async def find_new_adapters(self, catalog: Catalog) -> set[str]:
        """The names that `catalog` lacks, from a read of Redis that begins after this call."""
        names = self._take_adapters if catalog.directory else catalog.models
        fleets = [self._fleets[name] for name in names if self._fleets[name].workers.take_adapters]
        await asyncio.gather(*(fleet.workers.refresh(_REFRESH_SECONDS) for fleet in fleets))
        new: set[str] = set()
        for fleet in fleets:
            if known := catalog.models.get(fleet.name):
                new |= fleet.workers.served_model().adapters.loaded - known.adapters.loaded
        return new

    async def has_missed_an_adapter(self, request: ValidRequest, catalog: Catalog) -> bool:
        """An alias's pattern may have stood in for an adapter that has only just been loaded."""
        name = request.model_name
        if not name or request.adapter or catalog.fixed_name or name in catalog.splits:
            return False
        names = self._fleets[request.fleet].offer.names
        if name == names.model or name in names.aliases:
            return False
        return name.endswith(tuple(await self.find_new_adapters(catalog)))

    async def others_with_name(self, own: Fleet, name: str) -> list[str]:
        """The fleets from which `own` would take the name, if it were to load such an adapter."""
        if name in own.offer.names.adapters.loaded:
            return []
        others = [fleet for fleet in self._fleets.values() if fleet is not own]
        await asyncio.gather(*(fleet.workers.refresh(_REFRESH_SECONDS) for fleet in others))
        owners = self.directory.owners_of(name)
        return [
            fleet.name
            for fleet in others
            if fleet.name in owners
            or name in (load.name for load in fleet.view.intent.adapter_loads)
        ]

    def _renew(self) -> None:
        offers = {name: fleet.offer for name, fleet in self._fleets.items()}
        names = {name: offer.names for name, offer in offers.items()}
        if names != self.directory.fleets:
            self.directory = Directory(names)
            self._log_new_conflicts()
        self._take_adapters = [name for name, offer in offers.items() if offer.takes_adapters]
        self.servable = sum(offer.can_serve for offer in offers.values())  # paused ones included
        self._by_fleet = {}
        self._of_all = Catalog(
            {name: offer.model for name, offer in offers.items() if offer.model},
            self._settings,
            directory=self.directory,
            ready=frozenset(name for name, offer in offers.items() if offer.is_ready),
            splits=self._splits,
        )

    def _log_new_conflicts(self) -> None:
        conflicts = self.directory.conflicts()
        for name, fleets in conflicts.items():
            if fleets != self._conflicts.get(name):
                fields = {"name": name, "fleets": fleets}
                log.error("several fleets claim one name", extra={"fields": fields})
        self._conflicts = conflicts
