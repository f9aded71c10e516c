"""The last release holds only the text of a multimodal model."""

import functools

from tests.engine_worker.torch_engine.families.test_images_in_a_fleet import (
    TORCH,
    assert_sees_as,
    replace_the_workers,
    update,
)
from tests.support.vision import gemma_of_two_seeds


def test_a_worker_with_a_tower_joins_its_fleet_and_takes_updates_with_it(fleet, release, tmp_path):
    folders = functools.partial(gemma_of_two_seeds, tmp_path)
    fleet.model = folders(0, 0)
    fleet.start(
        gateway={"environment": release.environment}, environment=release.environment, **TORCH
    )
    update(fleet, folders(1, None))
    fleet.gateway.close()
    fleet.gateways.clear()

    fleet.add_gateway()
    fleet.add_worker(**TORCH)
    fleet.wait_ready(2)
    assert_sees_as(fleet, folders(1, 0))
    update(fleet, folders(2, 2))
    assert_sees_as(fleet, folders(2, 2))
    replace_the_workers(fleet)
    assert_sees_as(fleet, folders(2, 2))
