"""Several fleets in one Redis, behind gateways that follow them all."""

import copy
from pathlib import Path
from typing import Any, Self

import httpx

from loadtest.harness.fleet import Fleet
from loadtest.harness.processes import RedisServer, Server


class Fleets:
    """`fleets["a"]` is a `Fleet` like any other, whose gateways' URLs end in /fleets/a."""

    def __init__(self, folder: Path | str, model: Path | str, **common: Any) -> None:
        self._all = Fleet(folder, model, **common)  # it has the gateways, and no workers
        self._common = common
        self._fleets: dict[str, Fleet] = {}
        self.redis: RedisServer = self._all.redis
        self.gateways = self._all.gateways

    def __getitem__(self, name: str) -> Fleet:
        return self._fleets[name]

    @property
    def gateway(self) -> Server:
        return self.gateways[0]

    @property
    def workers(self) -> list[Server]:
        return [worker for fleet in self._fleets.values() for worker in fleet.workers]

    def add(
        self, name: str, model: Path | str | None = None, workers: int = 1, **worker: Any
    ) -> Fleet:
        """Its model has the fleet's name, unless `worker` gives a `served_model_name`."""
        folder = self._all.folder / name
        folder.mkdir()
        fleet = Fleet(folder, model or self._all.model, self.redis, fleet=name, **self._common)
        worker.setdefault("served_model_name", name)
        for _ in range(workers):
            fleet.add_worker(**worker)
        self._fleets[name] = fleet
        return fleet

    def add_gateway(self, **settings: Any) -> Server:
        """It follows every fleet that has been added, unless `fleet` lists some."""
        followed = settings.setdefault("fleet", list(self._fleets))
        gateway = self._all.add_gateway(**settings)
        for name in followed:
            self._fleets[name].gateways.append(_under(f"/fleets/{name}", gateway))
        return gateway

    def start(self, gateways: int = 1, **settings: Any) -> Self:
        for _ in range(gateways):
            self.add_gateway(**settings)
        self.wait_ready()
        return self

    def wait_ready(self) -> None:
        """Until each fleet that has live workers is ready with all of them."""
        for fleet in self._fleets.values():
            if workers := sum(worker.popen.poll() is None for worker in fleet.workers):
                fleet.wait_ready(workers)

    def logs(self) -> str:
        return "\n".join(fleet.logs() for fleet in self._fleets.values())

    def close(self) -> None:
        for fleet in [*self._fleets.values(), self._all]:
            fleet.close()


def _under(prefix: str, gateway: Server) -> Server:
    """The same process, at another base URL."""
    server = copy.copy(gateway)
    server.url = gateway.url + prefix
    server.http = httpx.Client(
        base_url=server.url,
        headers=gateway.http.headers,
        timeout=gateway.http.timeout,
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
        verify=False,
    )
    return server
