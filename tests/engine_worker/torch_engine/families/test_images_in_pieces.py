"""On the CPU, the real loop runs a tower between its steps, and everyone else goes on."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engine_worker.backends.stepped import tower
from engine_worker.torch_engine.families.from_transformers import image_store
from readiness.records import MemoryState, WeightsId
from tests.engine_worker.torch_engine.agreement import TOLERANCE
from tests.engine_worker.torch_engine.families.test_updates import update
from tests.engine_worker.torch_engine.seeing import GREEDY, TWO_IMAGES, Served
from tests.support.vision import (
    VISION_FAMILIES,
    greedy_reference,
    picture,
    save_vision_family,
    tiny_vision_model,
)


class Worker:
    """The loop's `Membership`. Its tower never gets past its first norm while it `is_held`."""

    weights = WeightsId()
    is_steady = False
    paused = False

    def __init__(self, served):
        self.served = served
        self.may_sample = True
        self.is_held = True
        self.failure = None  # for the tower to raise
        self.turns_held = 0
        self.settles = 0
        self.commit = None
        self.memory = None
        self.ended = {}
        self.logprobs = {}

    def hold(self, module, arguments, output):
        while self.is_held:
            self.turns_held += 1
            torch.zeros(1)
        if failure := self.failure:
            self.failure = None
            raise failure

    def settle(self):
        self.settles += 1

    def take_due_commit(self):
        return self.commit and SimpleNamespace(staged=SimpleNamespace(commit=self.commit))

    def committed(self, pending):
        self.commit = None
        self.served.scheduler.drop_all_kv()

    def take_due_memory(self):
        return self.memory

    def memory_changed(self, error):
        assert not error
        self.memory = None

    def emit(self, weights, outputs):
        for sequence, _, extra in outputs:
            self.logprobs.setdefault(sequence, []).append(extra["score"][0])

    def end(self, ids, reason):
        for id in ids:
            self.ended[id] = reason
            self.served.scheduler.finish(id)
        self.backend.wake()

    async def submit(self, files, **options):
        sequences, images = self.served.hold(files, **options)
        assert await self.backend.prepare_images(sequences, images) is None
        for sequence in sequences:
            sequence.request.ids.append(sequence.id)
            self.served.scheduler.enqueue(sequence)
        self.backend.wake()
        return sequences

    async def until(self, condition):
        self.backend.wake()
        async with asyncio.timeout(60):
            while not condition():
                assert not self.loop.done(), self.loop.exception()
                await asyncio.sleep(0.001)

    async def until_in_the_tower(self):
        turns = self.turns_held
        await self.until(lambda: self.turns_held > turns)

    async def pass_once(self):
        settles = self.settles
        await self.until(lambda: self.settles > settles)

    async def check(self, sequences, files, folder=None):
        await self.until(lambda: all(each.state == "finished" for each in sequences))
        inputs = self.served.inputs(files)
        tokens, logprobs = greedy_reference(folder or self.served.folder, inputs, 6)
        for sequence in sequences:
            assert sequence.tokens[sequence.prompt_len :] == tokens
            assert self.logprobs[sequence] == pytest.approx(logprobs, abs=TOLERANCE)


@contextlib.asynccontextmanager
async def running(served):
    served.restart(in_pieces=True)
    worker = Worker(served)
    norm = next(
        module
        for name, module in served.tower._outer.named_modules()
        if "vis" in name and "Norm" in type(module).__name__
    )
    with (
        ThreadPoolExecutor(1) as thread,
        norm.register_forward_hook(worker.hold),
        served.counting_encodes() as worker.encode,
    ):
        worker.backend = served.loaded.make_backend(
            worker, scheduler=served.scheduler, thread=thread
        )
        worker.loop = asyncio.create_task(worker.backend.run())
        try:
            yield worker
        finally:
            worker.is_held = False
            worker.loop.cancel()


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr(tower, "SHORTEST_PIECE_SECONDS", 0)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Served(save_vision_family(tmp_path_factory.mktemp("qwen"), "qwen3_5"), "qwen3_5")


@pytest.fixture
async def worker(qwen):
    async with running(qwen) as worker:
        yield worker


@pytest.mark.parametrize("family", VISION_FAMILIES)
async def test_a_neighbour_runs_from_start_to_end_while_the_tower_works(tmp_path, family):
    async with running(Served(save_vision_family(tmp_path, family), family)) as worker:
        seeing = await worker.submit(TWO_IMAGES, choices=3)
        await worker.until_in_the_tower()
        await worker.check(await worker.submit(()), ())
        assert not any(each.output_len for each in seeing)

        worker.is_held = False
        await worker.check(seeing, TWO_IMAGES)
        assert worker.encode.call_count == 2
        assert all(each.cached_tokens > each.images[0].start for each in seeing[1:])


async def test_a_prompt_whose_images_are_cached_passes_one_that_waits(worker):
    worker.is_held = False
    await worker.check(await worker.submit(TWO_IMAGES), TWO_IMAGES)
    worker.is_held = True
    for seed in (5, 6):
        await worker.submit((picture(seed, 24, 56),))
    await worker.until_in_the_tower()
    await worker.check(await worker.submit(TWO_IMAGES), TWO_IMAGES)
    assert len(worker.served.scheduler.running) == 1


async def test_text_passes_more_waiting_images_than_the_batch_has_places(worker):
    seeing = await worker.submit(TWO_IMAGES, choices=10)
    await worker.until_in_the_tower()
    await worker.check(await worker.submit(()), ())
    worker.is_held = False
    await worker.check(seeing, TWO_IMAGES)


async def test_the_tower_rests_during_a_pause_and_then_goes_on(worker):
    seeing = await worker.submit(TWO_IMAGES)
    await worker.until_in_the_tower()
    worker.may_sample = False
    await worker.pass_once()
    turns = worker.turns_held
    for _ in range(3):
        await worker.pass_once()
    assert worker.turns_held == turns

    worker.may_sample, worker.is_held = True, False
    await worker.check(seeing, TWO_IMAGES)
    assert worker.encode.call_count == 2


async def test_a_commit_starts_the_image_again_with_the_new_tower(tmp_path):
    old, new = (save_vision_family(tmp_path / str(seed), "qwen3_5", seed) for seed in range(2))
    tensors = tiny_vision_model("qwen3_5", seed=1).state_dict().items()
    async with running(Served(old, "qwen3_5")) as worker:
        seeing = await worker.submit(TWO_IMAGES)
        await worker.until_in_the_tower()
        worker.commit = lambda: update(worker.served.loaded, tensors)
        await worker.until(lambda: not worker.commit)
        worker.is_held = False
        await worker.check(seeing, TWO_IMAGES, new)
        assert worker.encode.call_count == 3


@pytest.mark.parametrize(("family", "sends_the_tower"), [("qwen3_5", True), ("gemma4", False)])
async def test_commits_that_keep_the_tower_restart_no_image(tmp_path, family, sends_the_tower):
    served = Served(save_vision_family(tmp_path, family), family)
    tower = served.tower.tensors
    trained = tiny_vision_model(family)
    text = tiny_vision_model(family, seed=1).state_dict()
    trained.load_state_dict({name: text[name] for name in text.keys() - tower}, strict=False)
    new = save_vision_family(tmp_path / "new", family)
    trained.save_pretrained(new)
    tensors = [
        each for each in trained.state_dict().items() if sends_the_tower or each[0] not in tower
    ]
    async with running(served) as worker:
        worker.is_held = False
        await worker.check(await worker.submit(TWO_IMAGES[:1]), TWO_IMAGES[:1])
        worker.is_held = True
        seeing = await worker.submit(TWO_IMAGES)
        for _ in range(2):
            await worker.until_in_the_tower()
            worker.commit = lambda: update(served.loaded, tensors)
            await worker.until(lambda: not worker.commit)
        worker.is_held = False
        await worker.check(seeing, TWO_IMAGES, new)
        assert worker.encode.call_count == 2


async def test_a_sleep_drops_the_work_in_progress(worker):
    seeing = await worker.submit(TWO_IMAGES)
    await worker.until_in_the_tower()
    worker.may_sample = False
    await worker.pass_once()
    worker.served.scheduler.drop_all_kv()
    for memory in (MemoryState.WEIGHTS_ON_HOST, MemoryState.AWAKE):
        worker.memory = memory
        await worker.until(lambda: worker.memory is None)
        assert not worker.served.engine.images._unfinished
    worker.may_sample, worker.is_held = True, False
    await worker.check(seeing, TWO_IMAGES)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_the_work_is_dropped_when_its_last_caller_leaves(worker, is_paused):
    (first,), (second,) = await worker.submit(TWO_IMAGES), await worker.submit(TWO_IMAGES)
    await worker.until_in_the_tower()
    worker.end([first.id], "abort")
    await worker.pass_once()
    await worker.until_in_the_tower()
    assert worker.encode.call_count == 1

    if is_paused:
        worker.may_sample = False
        await worker.pass_once()
    worker.end([second.id], "abort")
    await worker.pass_once()
    store = worker.served.engine.images
    await worker.until(lambda: not store._unfinished)
    assert not (store._features or worker.served.scheduler.awaited.lacking)


async def test_a_failing_tower_ends_only_the_requests_with_its_image(worker):
    (failing,) = await worker.submit(TWO_IMAGES)
    other = await worker.submit(TWO_IMAGES[1:])
    worker.failure, worker.is_held = torch.OutOfMemoryError("no memory"), False
    await worker.check(other, TWO_IMAGES[1:])
    assert worker.ended == {failing.id: "error"}


async def test_a_request_that_fails_its_steps_is_found_although_its_trial_lacks_an_image(
    worker, monkeypatch
):
    engine = worker.served.engine
    launch = engine.launch

    def fail_a_decode(chunks):
        if not any(each.sampling.seed == 1 and each.start > each.prompt_len for each in chunks):
            return launch(chunks)
        if worker.encode.call_count == 1:
            engine.images.forget()
        raise MemoryError

    monkeypatch.setattr(engine, "launch", fail_a_decode)
    worker.is_held = False
    (failing,) = await worker.submit(TWO_IMAGES[:1], sampling=replace(GREEDY, seed=1))
    await worker.check(await worker.submit(TWO_IMAGES[:1]), TWO_IMAGES[:1])
    await worker.until(lambda: worker.ended)
    assert worker.ended == {failing.id: "error"}
    assert worker.encode.call_count == 2


async def test_a_prompt_keeps_its_images_although_they_overfill_the_store(worker, monkeypatch):
    monkeypatch.setattr(image_store, "FEATURE_BYTES", 1)
    worker.is_held = False
    await worker.check(await worker.submit(TWO_IMAGES), TWO_IMAGES)
    assert worker.encode.call_count == 2
    await worker.submit((picture(5, 24, 56),), sampling=replace(GREEDY, max_tokens=1))
    await worker.until(lambda: not worker.served.scheduler.sequences)
    assert len(worker.served.engine.images._features) == 1
