"""Which model a name stands for, among those that a call may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from gateway.api.validation import allowed_models, model_names
from gateway.api.validation.bodies import Body, load_json
from gateway.api.validation.directory import Directory, FleetNames
from gateway.api.validation.episode import InEpisode
from gateway.api.validation.side_choice import NO_CONVERSATION, ConversationSoFar, SideChoice
from gateway.api.validation.tasks import check_generates
from gateway.api.validation.validator import Validator
from gateway.images.request_images import RequestImages
from gateway.images.wanted import NOTHING_FOUND, Found
from gateway.settings import GatewaySettings
from gateway.text.codec import ServedModel
from tidegate.protocol.model import ModelCard
from tidegate.runtime.errors import ApiError


class Named(NamedTuple):
    """What a name stands for."""

    fleet: str
    adapter: str | None  # None for the fleet's model itself


class Chooser(Protocol):
    """Of a split: a name that stands for one of several others. It must pickle."""

    def choose(self, catalog: "Catalog", body: Body | None, conversation: ConversationSoFar) -> str:
        """The name of a model or an adapter. Raises ApiError."""

    def card(self, catalog: "Catalog") -> ModelCard | None:
        """What holds for every side. None if the catalog has none of them."""


@dataclass(slots=True)
class Catalog:
    """The one place where a name becomes a fleet and an adapter. Its methods raise ApiError.

    Many calls share one, so it is replaced rather than changed.
    """

    models: Mapping[str, ServedModel]  # by the fleet's name; one that was never linked has none
    settings: GatewaySettings
    found_images: Found = NOTHING_FOUND
    directory: Directory | None = None  # without one, `models` and `settings` are one fleet's
    ready: frozenset[str] = frozenset()  # the fleets that are
    splits: Mapping[str, Chooser] = field(default_factory=dict)
    side_choice: SideChoice | None = None  # the call's own, if there are splits
    allowed: allowed_models.Allowed | None = None  # if the caller is limited to some models
    fixed_name: str | None = None  # takes the place of whatever name a body gives
    episode: InEpisode | None = None

    def load(self, body: bytes) -> dict[str, Any]:
        return load_json(body, self.settings.max_json_depth)

    def validator_for(
        self,
        name: str | None,
        more_aliases: tuple[str, ...] = (),
        *,
        body: Body | None = None,
        conversation: ConversationSoFar = NO_CONVERSATION,
        any_task: bool = False,
    ) -> Validator:
        """`more_aliases` are the dialect's own. A split chooses by `body` and `conversation`.

        Without `any_task`, a model that doesn't generate is refused.
        """
        name = self.fixed_name or name
        if name and name in self.splits:
            name = self.splits[name].choose(self, body, conversation)
        fleet, adapter = self.find(name, more_aliases, body)
        model = self.models[fleet]
        if self.allowed is not None:  # so that `lora_path` finds no other adapter
            model = replace(model, adapters=self.names_of(fleet).adapters)
        if not any_task:
            check_generates(model.card)
        settings = self.settings_of(fleet)
        images = RequestImages(fleet, model, settings, self.found_images)
        return Validator(fleet, model, adapter, settings, images, self.episode)

    def find(
        self, name: str | None, more_aliases: tuple[str, ...] = (), body: Body | None = None
    ) -> Named:
        """For the name of a model, an alias or an adapter. A sole fleet's model needs none."""
        if self.allowed is None:
            return self._find_for_anyone(name, more_aliases)
        error = None
        try:
            named = self._find_for_anyone(name, more_aliases)
            if allowed_models.may_use(self.names_of(named.fleet), named.adapter, body):
                return named
        except ApiError as raised:
            error = raised
        fleets = self.directory.fleets if self.directory else self.models
        raise allowed_models.refusal(name, self.allowed, map(self.names_of, fleets), error)

    def find_exactly(self, name: str) -> Named | None:
        """None if the name only fits an alias's pattern."""
        named = self.find(name)
        return named if named.adapter or name in self.names_of(named.fleet).of_the_model else None

    def find_if_there(self, name: str) -> Named | None:
        """As `find_exactly`, but it never raises."""
        try:
            return self.find_exactly(name)
        except ApiError:
            return None

    def knows(self, name: str) -> bool:
        """Whether a fleet has exactly this name, though no worker may have loaded it yet."""
        if self.directory:
            return bool(self.directory.owners_of(name))
        return self.find_if_there(name) is not None

    def names_of(self, fleet: str) -> FleetNames:
        """Those that the caller may use."""
        if self.directory:
            names = self.directory.fleets[fleet]
        else:
            model = self.models[fleet]
            aliases = self.settings.served_model_name or ()
            names = FleetNames(model.card.name, aliases, model.adapters)
        return names if self.allowed is None else allowed_models.as_seen(names, self.allowed)

    def _find_for_anyone(self, name: str | None, more_aliases: tuple[str, ...]) -> Named:
        directory = self.directory
        fleet = directory.fleet_of(name, more_aliases) if directory else next(iter(self.models))
        aliases = (self.settings_of(fleet).served_model_name or ()) + more_aliases
        model = self.models.get(fleet)
        found = model and model_names.match(name, model, aliases)
        if found:
            return Named(fleet, found.adapter)
        if model and not self.directory:
            raise model_names.no_such_model(str(name), model, aliases)
        message = f"no worker of the fleet {fleet!r} has loaded the model yet"
        raise ApiError(503, message, code="no_workers")

    def likely_fleet(self, body: bytes) -> str | None:
        return self.directory.guess(body) if self.directory else next(iter(self.models), None)

    def settings_of(self, fleet: str) -> GatewaySettings:
        return self.settings.by_fleet[fleet] if self.directory else self.settings
