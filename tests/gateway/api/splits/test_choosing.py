"""Choosing a side on a gateway that has yet to load one of the fleets' models."""

from types import SimpleNamespace

import pytest

from gateway.api.splits.choosing import SideChooser
from gateway.api.splits.table import SplitTable
from gateway.api.validation.bodies import Body
from gateway.api.validation.catalog import Catalog
from gateway.api.validation.directory import Directory, FleetNames
from gateway.api.validation.side_choice import NO_CONVERSATION, SideChoice
from gateway.settings import GatewaySettings
from gateway.text.codec import NO_ADAPTERS
from tidegate.runtime.errors import ApiError


def choose(route, weights, fields, *, old_is_named=True):
    """Only the fleet `new` has a worker."""
    card = SimpleNamespace(name="new", pooling=None)
    codec = SimpleNamespace(has_the_ids_of=lambda other: other is codec)
    names = {"old": FleetNames("old" if old_is_named else None), "new": FleetNames("new")}
    catalog = Catalog(
        {"new": SimpleNamespace(card=card, codec=codec, adapters=NO_ADAPTERS)},
        GatewaySettings(fleet="new,old"),
        directory=Directory(names),
        ready=frozenset({"new"}),
        side_choice=SideChoice(),
    )
    split = SplitTable().with_weights(route, weights, now=1).live[route]
    SideChooser(split).choose(catalog, Body(**fields), NO_CONVERSATION)
    return catalog.side_choice.chosen


@pytest.mark.parametrize("fields", [{"prompt": [5]}, {"weight_version": "v1"}, {"lora_path": "a"}])
@pytest.mark.parametrize(
    ("weights", "old_is_named"), [({"old": 95, "new": 5}, False), ({"new": 1}, True)]
)
def test_a_request_about_a_model_that_is_loading_is_a_503(fields, weights, old_is_named):
    with pytest.raises(ApiError) as raised:
        choose("old", weights, fields, old_is_named=old_is_named)
    assert raised.value.status == 503


def test_a_fleet_without_a_name_keeps_no_token_ids_from_a_route_of_others():
    assert choose("chat", {"new": 1}, {"prompt": [5]}, old_is_named=False).side == "new"


def test_a_side_that_has_yet_to_load_counts_as_yielding():
    chosen = choose("chat", {"old": 1e9, "new": 1}, {"user": "u"})
    assert (chosen.side, chosen.own_side) == ("new", "old")
