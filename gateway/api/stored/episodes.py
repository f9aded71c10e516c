"""What the routes ask of episodes, and the errors that they get. No error names an id."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from gateway.api.stored.episode_records import (
    Call,
    Earlier,
    Episode,
    Terms,
    fleets_prefix,
    prefix_of,
)
from gateway.api.stored.episode_store import EpisodeStore, Lost, Missing, NotAllowed, OverBudget
from gateway.api.stored.storage import Full, Storage
from readiness.store import REDIS_ERRORS
from tidegate.runtime.errors import ApiError


class Episodes:
    """Its methods raise ApiError."""

    def __init__(self, storages: Mapping[str, Storage]) -> None:
        self._stores = {fleet: EpisodeStore(storage, fleet) for fleet, storage in storages.items()}
        self._fleets_by_prefix = {fleets_prefix(fleet): fleet for fleet in storages}

    def fleet_of(self, id: str) -> str:
        fleet = self._fleets_by_prefix.get(prefix_of(id) or "")
        if not fleet:
            raise no_such_episode()
        return fleet

    # For the agent's calls

    async def check(self, id: str) -> None:
        """Raises unless it exists."""
        with self._using(self.fleet_of(id)) as store:
            await store.check(id)

    async def open(self, id: str) -> Episode:
        """Raises if the episode can take no more calls."""
        with self._using(self.fleet_of(id)) as store:
            episode = await store.open(id, needs_room=True)
        if episode.reached_limit == "token_budget":
            raise _over_budget(episode)
        if episode.reached_limit == "time_limit":
            message = f"this episode has reached its time limit of {episode.terms.time_limit:g} s"
            raise ApiError(400, message, code="episode_timed_out")
        return episode

    async def find(self, episode: Episode, keys: Sequence[bytes]) -> Earlier | None:
        """The call with the last of `keys` that any has."""
        with self._using(episode.fleet) as store:
            return await store.find(episode, keys)

    async def record(self, episode: Episode, *calls: Call) -> None:
        """The choices of one reply. If this raises, the reply must not be sent."""
        try:
            with self._using(episode.fleet) as store:
                for call in calls:
                    await store.record(episode, call)
        except (ApiError, OverBudget) as error:
            await self.abandon(episode, *calls)  # a write whose answer was lost may have been made
            raise error if isinstance(error, ApiError) else _over_budget(episode) from None

    async def abandon(self, episode: Episode, *calls: Call) -> None:
        """Notes, if it can, that their reply has not reached the agent."""
        with contextlib.suppress(ApiError), self._using(episode.fleet) as store:
            for call in calls:
                await store.abandon(episode, call)

    # For the trainer

    async def create(self, fleet: str, terms: Terms) -> str:
        with self._using(fleet) as store:
            return await store.create(terms)

    async def read(self, id: str) -> tuple[Episode, list[Call]]:
        with self._using(self.fleet_of(id)) as store:
            episode = await store.open(id)
            return episode, await store.calls_of(episode)

    async def delete(self, id: str) -> bool:
        with self._using(self.fleet_of(id)) as store:
            return await store.delete(id)

    async def delete_unused(self, fleet: str, seconds: float) -> list[str]:
        """Returns their tags."""
        with self._using(fleet) as store:
            return await store.delete_unused(seconds)

    @contextlib.contextmanager
    def _using(self, fleet: str) -> Iterator[EpisodeStore]:
        store = self._stores[fleet]
        try:
            yield store
        except Missing:
            raise no_such_episode() from None
        except Lost as error:
            raise ApiError(410, f"this episode is lost: {error}", code="episode_lost") from None
        except NotAllowed:
            message = "episodes need the Redis user to have +info, which shows a restart of Redis"
            raise ApiError(400, message, code="store_not_allowed") from None
        except Full:
            raise _full(store.storage) from None
        except REDIS_ERRORS as error:
            store.storage.warn_of(error)
            message = "the Redis that stores episodes is down or full; try again"
            raise ApiError(503, message, code="store_unavailable") from None


def no_such_episode() -> ApiError:
    message = (
        "no such episode: it was deleted, went unused for a day, was lost by Redis, "
        "or is of a fleet that this gateway doesn't follow"
    )
    return ApiError(404, message, code="episode_not_found")


def _over_budget(episode: Episode) -> ApiError:
    budget = episode.terms.token_budget
    message = f"this episode's budget of {budget} tokens has no room for this call"
    return ApiError(400, message, code="episode_budget_spent")


def _full(storage: Storage) -> ApiError:
    limit = "--store-size" if storage.capacity == storage.size else "Redis's maxmemory"
    message = (
        f"episodes fill the store's {storage.capacity} bytes; "
        f"delete each once it is read, POST /delete_unused_episodes, or raise {limit}"
    )
    return ApiError(503, message, code="store_full")
