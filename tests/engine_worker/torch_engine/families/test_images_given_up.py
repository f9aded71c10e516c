"""A step gives up an image that nobody wants, or that fails, and is right for everyone else."""

import asyncio
import contextlib
from unittest import mock

import pytest
import torch

from tests.engine_worker.torch_engine.seeing import TWO_IMAGES, Served
from tests.support.vision import picture, save_vision_family

# It shares the blocks of the first image with a prompt of `TWO_IMAGES`.
OTHER_IMAGES = (TWO_IMAGES[0], picture(2, 24, 56))


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_vl", "gemma3"])
def loaded(request, tmp_path_factory):
    family = request.param
    return Served(save_vision_family(tmp_path_factory.mktemp(family), family), family)


@pytest.fixture
def served(loaded):
    loaded.restart()
    return loaded


@contextlib.contextmanager
def in_the_tower(served, action):
    """Acts after the first norm of the first encoding. Yields the later ones that run for it."""
    norms = [
        module
        for name, module in served.tower._outer.named_modules()
        if "vis" in name and isinstance(module, torch.nn.LayerNorm)
    ]
    acted, later = [], []

    def after_norm(module, arguments, output):
        if encode.call_count != 1:
            return
        if acted:
            later.append(module)
        else:
            acted.append(module)
            action()

    with served.counting_encodes() as encode, contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(after_norm))
        yield later
    assert acted


def abort(served, sequences):
    return lambda: [served.scheduler.finish(each.id) for each in sequences]


def test_the_tower_stops_when_all_choices_have_left_and_nothing_of_it_is_cached(served):
    text = served.submit(())
    leaving = served.submit(TWO_IMAGES, choices=2)
    with in_the_tower(served, abort(served, leaving)) as later:
        served.check(text, ())
    assert not later
    assert not served.engine.images._features

    (again,) = served.submit(TWO_IMAGES)
    served.check([again], TWO_IMAGES)
    assert again.cached_tokens <= again.images[0].start


def test_the_tower_goes_on_for_another_request_with_the_image(served):
    leaving, staying = served.submit(TWO_IMAGES), served.submit(TWO_IMAGES)
    with in_the_tower(served, abort(served, leaving)) as later:
        served.check(staying, TWO_IMAGES)
        assert served.tower.encode.call_count == 2
    assert later


def test_a_request_that_shares_the_blocks_before_the_image_is_right(served):
    leaving, staying = served.submit(TWO_IMAGES), served.submit(OTHER_IMAGES)
    with in_the_tower(served, abort(served, leaving)):
        served.check(staying, OTHER_IMAGES)
        assert served.tower.encode.call_count == 2
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)


def test_a_step_behind_it_finds_none_of_its_blocks(served):
    scheduler = served.scheduler
    with in_the_tower(served, abort(served, served.submit(TWO_IMAGES))):
        launched = []
        while scheduler.sequences:
            launched.append(served.engine.launch(scheduler.schedule()))
            scheduler.note_launch()
    (again,) = served.submit(TWO_IMAGES)
    launched.append(served.engine.launch(scheduler.schedule()))
    assert again.cached_tokens <= again.images[0].start
    for step in launched:
        scheduler.complete(step.collect())


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_tower_out_of_memory_fails_only_the_request_of_its_image(served, overlaps, monkeypatch):
    monkeypatch.setattr(served.engine, "overlaps", overlaps)
    scheduler = served.scheduler
    membership = mock.Mock()
    membership.end.side_effect = lambda ids, reason: [scheduler.finish(id) for id in ids]
    backend = served.loaded.make_backend(membership, scheduler=scheduler)
    (text,), (failing,) = served.submit(()), served.submit(TWO_IMAGES)
    failing.request.ids.append(failing.id)

    async def run():
        while scheduler.sequences or backend._steps.in_flight:
            await backend._step(scheduler.schedule())

    with in_the_tower(served, mock.Mock(side_effect=torch.OutOfMemoryError("no memory"))):
        asyncio.run(run())
    membership.end.assert_called_once_with([failing.id], "error")
    assert (failing.output_len, text.output_len) == (0, 6)
    assert scheduler.cache_epoch == 0
    served.check(served.submit(TWO_IMAGES), TWO_IMAGES)
