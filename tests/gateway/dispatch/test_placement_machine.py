"""Random lives of one request: admission, failover, hand-offs and adapters (invariants 4 to 7).

The placement's state machine runs inside the real LiveRequest, on real links whose connection is
replaced by the test. The test plays the workers, and may delay any answer for as long as it likes.
"""

import asyncio
import contextlib
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.dispatch.link import WorkerLink
from gateway.dispatch.placement import Phase, Policy
from gateway.dispatch.request import LiveRequest
from gateway.dispatch.workers import Workers
from gateway.text.codec import ServedModel
from gateway.text.events import AdapterSpan, Span
from gateway.valid_request import ValidRequest
from readiness.changes import Snapshot, pauses
from readiness.records import AdapterAttempt, AdapterId, AdapterReport, Intent, Model, Report
from tests.support.machines import machine_settings
from tidegate.protocol import messages
from tidegate.protocol.commands import End, HandOff, Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.model import ModelCard
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.errors import ApiError

pytestmark = pytest.mark.slow

MAX_TOKENS = 3
MAX_MOVES = 2
FAILOVER_TIMEOUT = 10
ROLES = {"d1": "both", "d2": "decode", "p1": "prefill", "p2": "prefill"}
workers = st.sampled_from(sorted(ROLES))


def card(capacity):
    return ModelCard("m", "d", 100, 50, "float32", "cpu", "raw_logprobs", [], {}, capacity)


class PlayedWorker(WorkerLink):
    """A real link, and what the worker at its other end holds."""

    def __init__(self, id, view, owner, capacity, on_submit):
        with patch("gateway.dispatch.link.run_in_background", lambda work: work.close()):
            super().__init__(Report(id, f"http://{id}"), view, None, owner)
        self.card = card(capacity)
        self.unanswered = []
        self.held = {}  # each choice's tokens so far, by key
        self.awaiting_handoff = set()
        self.submitted = []
        self.adapter = None  # the generation that it holds
        self.in_use = None  # the one that the request has here, which outlasts an unload
        self.failures = ()
        self._on_submit = on_submit
        self.come_up()

    def come_up(self):
        self.adapter = self._view.intent.adapter_named("a")
        self.failures = ()
        self.say(messages.NewIntent(self._view.intent))
        self.send_report()

    def send_report(self):
        live = (self.adapter.generation,) if self.adapter else ()
        adapters = AdapterReport(8, 8, live, self.failures)
        self.say(
            messages.Heartbeat(Report(self.id, "", ROLES[self.id], "serving", adapters=adapters), 0)
        )

    def go_down(self):
        self.unanswered.clear()
        self.held.clear()
        self.awaiting_handoff.clear()
        self._lose()

    def say(self, message):
        self._read([messages.encode(message)])

    def send(self, command):
        assert self.report, "a command was queued on a link that is down"
        match command:
            case Submit():
                self._on_submit(self, command)
                self.in_use = self.adapter if command.adapter else None
                self.submitted.append(command)
                self.unanswered.append(command)
                self.held |= {start.key: list(start.output) for start in command.choices}
                if command.handoff == "take":
                    self.awaiting_handoff |= {start.key for start in command.choices}
            case HandOff():
                assert set(command.keys) <= self.awaiting_handoff, (
                    "a hand-off came twice, or unasked"
                )
                self.awaiting_handoff -= set(command.keys)
            case End():
                for key in command.keys:
                    self.held.pop(key, None)

    def step(self, generation, outputs):
        adapter = self.in_use and messages.StepAdapter(self.in_use.generation, self.in_use.version)
        self.say(messages.Step(generation, "v", outputs, adapter))

    def runnable(self):
        unanswered = {start.key for submit in self.unanswered for start in submit.choices}
        return sorted(self.held.keys() - unanswered - self.awaiting_handoff)


class PlacementMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.now = 0
        self.clock = patch("gateway.dispatch.assignment.time", SimpleNamespace(monotonic=self.time))
        self.clock.start()

    def time(self):
        return self.now

    def do(self, action=lambda: None):
        """Run `action` on the event loop, and then the request's own task until it sleeps."""

        async def run():
            action()
            for _ in range(3):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())

    @initialize(
        context_first=st.booleans(),
        n=st.integers(1, 2),
        prompt_length=st.sampled_from([4, 40, 40]),
        capacity=st.sampled_from([1, 100]),
        paused=st.booleans(),
        is_trainers=st.booleans(),
        adapter=st.sampled_from([None, "a"]),
    )
    def arrive(self, context_first, n, prompt_length, capacity, paused, is_trainers, adapter):
        intent = Intent(epoch=1, model=Model("m", "d"), pause="keep" if paused else None)
        intent = replace(intent, adapters=(AdapterId("a", 1, "a1", ""),))
        self.view = SimpleNamespace(
            intent=intent,
            snapshot=Snapshot(intent, {}, 0),
            lease=5,
            trusted=False,
            learn=lambda intent: None,
            wake=lambda: None,
        )
        self.fleet = Workers(self.view, None, Policy(context_first, MAX_MOVES, FAILOVER_TIMEOUT))
        self.fleet.started = True
        self.fleet._tokenizers["d"] = (None, None)
        self.request = LiveRequest(["id"])
        self.shown = {index: [] for index in range(n)}
        self.finished = {}
        self.was_accepted = False
        self.stream_opened = False
        self.generation = 0  # of the last token
        self.adapter_generation = 0  # likewise
        self.labels = {}  # of the adapter that gave each token, by its choice
        self.was_unloaded = False
        self.placed_at = 0  # when a decode worker last had it
        valid = ValidRequest(
            [[5] * prompt_length], n, Sampling(MAX_TOKENS), False, None, 0, "", [], "prompt", None
        )._replace(is_trainers=is_trainers, adapter=adapter)

        def begin():
            for id in ROLES:
                link = PlayedWorker(id, self.view, self.fleet, capacity, self.check_submit)
                self.fleet.links[id] = link
            self.request.begin(
                valid, ServedModel(card(capacity), None, None), self.fleet, self.show
            )
            self.task = asyncio.ensure_future(self.serve())

        self.do(begin)

    async def serve(self):
        with contextlib.suppress(ApiError):
            await self.request.until_accepted()
            self.stream_opened = True
            await self.request.until_ended()

    def check_submit(self, link, submit):
        assert submit.adapter == self.request.output.valid.adapter
        assert submit.adapter_generation == self.adapter_generation
        if submit.adapter:
            assert link.adapter and link.adapter == self.view.intent.adapter_named("a")
        assert submit.continuation == self.request.assignments[0].placement.accepted
        assert submit.generation == self.generation

    def show(self, choices):
        for delta in (choice.take_delta() for choice in choices):
            assert delta.index not in self.finished, "output followed a terminal result"
            self.shown[delta.index] += delta.tokens
            if delta.finish:
                assert delta.finish.reason != "abort" or self.request.output.valid.is_trainers
                self.finished[delta.index] = delta.finish.reason
                self.check_spans(delta.finish.spans, self.labels.get(delta.index, []))

    def check_spans(self, spans, labels):
        expected = []
        for label, run in groupby(labels):
            start = expected[-1].end if expected else 0
            end = start + len(list(run))
            expected.append(AdapterSpan(label, start, end, "v") if label else Span("v", start, end))
        assert spans == expected

    def links(self, prefill=None):
        links = self.fleet.links.values()
        return [link for link in links if prefill in (None, ROLES[link.id] == "prefill")]

    # The workers

    @rule(code=st.sampled_from([None] * 6 + ["paused", "invalid", "overloaded", "unavailable"]))
    def workers_answer(self, code):
        for link in self.links():
            for submit in list(link.unanswered):
                link.unanswered.remove(submit)
                self.do(partial(self.answer, link, submit, code))

    def answer(self, link, submit, code):
        if not code:
            link.say(messages.Accepted(submit.key))
            return
        for start in submit.choices:
            link.held.pop(start.key, None)
        link.say(messages.SubmitRefused(submit.key, Refusal(code, "no", "prompt")))

    @rule(first_only=st.booleans())
    def decoders_step(self, first_only):
        for link in self.links(prefill=False):
            outputs = []
            for key in link.runnable()[: 1 if first_only else None]:
                tokens = link.held[key]
                tokens.append(len(tokens))
                labels = self.labels.setdefault(link.choice_of(key).index, [])
                labels.append(link.in_use and link.in_use.version)
                if len(tokens) < MAX_TOKENS:
                    outputs.append((key, tokens[-1]))
                else:
                    outputs.append((key, link.held.pop(key)[-1], {"finish": "length"}))
            if outputs:
                self.generation += 1
                self.adapter_generation = link.in_use.generation if link.in_use else 0
                self.do(partial(link.step, self.generation, outputs))

    @rule(fails=st.sampled_from([False, False, True]))
    def prefill_ends(self, fails):
        for link in self.links(prefill=True):
            for key in link.runnable():
                if link.held[key]:
                    continue  # it has been computed, and is retained
                link.held[key].append("computed")
                if fails:
                    del link.held[key]
                extra = {"finish": "error", "error": "NaN"} if fails else {"cached_tokens": 0}
                self.do(partial(link.step, 0, [(key, None, extra)]))

    @rule(id=workers, reason=st.sampled_from(["moved", "requeued"]))
    def worker_hands_everything_back(self, id, reason):
        self.end_everything(self.fleet.links[id], reason)

    def end_everything(self, link, reason):
        for key in list(link.held):
            if link.held.pop(key, None) is not None:
                self.do(partial(link.say, messages.Ended(key, reason)))

    @rule(id=workers)
    def link_goes_down_or_comes_up(self, id):
        link = self.fleet.links[id]
        self.do(link.go_down if link.report else link.come_up)

    @rule(id=workers, gets_it=st.booleans())
    def worker_tries_to_get_the_adapter(self, id, gets_it):
        link = self.fleet.links[id]
        newest = self.view.intent.adapter_named("a")
        if link.report and newest and not link.adapter:
            link.adapter = newest if gets_it else None
            link.failures = () if gets_it else (AdapterAttempt(newest.generation, error="no peer"),)
            self.do(link.send_report)

    # The rest of the world

    @rule(missed_by=st.sets(workers))
    def adapter_is_loaded_or_swapped(self, missed_by):
        epoch = self.view.intent.epoch + 1
        new = AdapterId("a", epoch, f"a{epoch}", "")
        self.view.intent = replace(self.view.intent, epoch=epoch, adapters=(new,))
        self.do(self.fleet.on_link_changed)
        for link in [link for link in self.links() if link.report]:
            link.adapter = None if link.id in missed_by else new
            if link.in_use and link.adapter:
                link.in_use = new
            elif link.in_use:
                self.end_everything(link, "moved")
            self.do(link.send_report)

    @rule(missed_by=st.sets(workers, max_size=1))
    def adapter_is_swapped_after_a_token(self, missed_by):
        """Which the other rules seldom bring about."""
        self.workers_answer(None)
        self.decoders_step(first_only=False)
        self.adapter_is_loaded_or_swapped(missed_by)

    @precondition(lambda self: self.now)  # else few requests would get far
    @rule()
    def adapter_is_unloaded(self):
        self.view.intent = replace(self.view.intent, epoch=self.view.intent.epoch + 1, adapters=())
        self.was_unloaded = True
        for link in [link for link in self.links() if link.report]:
            link.adapter = None
            self.do(link.send_report)
        self.do(self.fleet.on_link_changed)

    @rule(mode=st.sampled_from(["keep", "wait", None, None]))
    def pause_or_resume(self, mode):
        fleet = Snapshot(self.view.intent, {}, 0)
        self.view.intent = pauses.pause(fleet, mode, False) if mode else pauses.resume(fleet)
        self.do(self.fleet.on_link_changed)

    @precondition(lambda self: self.now > FAILOVER_TIMEOUT)
    @rule(how=st.sampled_from(["hang up", "abort by id", "abort pause"]))
    def request_is_ended(self, how):
        if not self.request.output.open:
            return
        if how == "hang up":
            self.do(lambda: self.request.output.fail(ApiError(499, "the client left")))
        elif how == "abort by id":
            self.do(self.request.output.abort)
        else:
            fleet = Snapshot(self.view.intent, {}, 0)
            self.view.intent = pauses.pause(fleet, "abort", False)
            for link in self.links():
                self.end_everything(link, "abort")
            self.do(self.fleet.on_link_changed)
            if not self.request.assignments[0].placement.accepted:
                return
        assert not self.request.output.open

    @rule(seconds=st.sampled_from([1, FAILOVER_TIMEOUT]))
    def time_passes(self, seconds):
        self.now += seconds
        if self.request.assignments[0].placement.phase in (Phase.RESERVED, Phase.DECODING):
            self.placed_at = self.now
        self.do(self.fleet.on_link_changed)

    # What always holds

    @invariant()
    def the_phase_says_who_holds_the_request(self):
        phase = self.request.assignments[0].placement.phase
        decoders = [link for link in self.links(prefill=False) if link.held]
        computing = [link for link in self.links(prefill=True) if [] in link.held.values()]
        has_decoder = phase in (Phase.SUBMITTED, Phase.RESERVING, Phase.RESERVED, Phase.DECODING)
        assert len(decoders) == has_decoder
        assert len(computing) == (phase in (Phase.PREFILLING, Phase.RESERVED))
        if decoders:
            assert not self.fleet.promised
            awaits_handoff = bool(decoders[0].awaiting_handoff & decoders[0].held.keys())
            assert awaits_handoff == (phase in (Phase.RESERVING, Phase.RESERVED))
        if phase is Phase.UNPLACED:
            assert self.fleet.waiting, "nothing would ever wake it"

    @invariant()
    def the_prompt_is_prefilled_at_most_once(self):
        assert sum(len(link.submitted) for link in self.links(prefill=True)) <= 1

    @invariant()
    def no_token_is_lost_or_repeated(self):
        for index, tokens in self.shown.items():
            assert tokens == list(range(len(tokens)))
            assert (self.finished.get(index) == "length") == (len(tokens) == MAX_TOKENS)

    @invariant()
    def an_accepted_request_is_never_turned_away(self):
        error = self.request.output.error
        if error and error.code in ("model_not_found", "adapter_lost"):
            assert self.request.output.valid.adapter
            assert self.was_unloaded or error.code == "adapter_lost"
        elif self.was_accepted and error:
            cut_short = () if self.request.output.valid.is_trainers else ("paused", "aborted")
            assert error.status == 499 or error.code in ("worker_lost", "no_workers", *cut_short)
        if self.was_accepted and error and error.code in ("no_workers", "adapter_lost"):
            assert self.now - self.placed_at >= FAILOVER_TIMEOUT
        self.was_accepted |= self.request.assignments[0].placement.accepted
        assert self.stream_opened or not self.was_accepted
        assert (
            self.request.assignments[0].placement.losses <= MAX_MOVES or error.code == "worker_lost"
        )

    @invariant()
    def an_ended_request_leaves_nothing_behind(self):
        assert self.task.done() == (not self.request.output.open)
        if self.task.done():
            self.task.result()
            assert self.request.output.error or self.finished.keys() == self.shown.keys()
            assert not self.fleet.waiting and not self.fleet.promised
            for link in self.links():
                assert not link.held and not link._submits and not link._choices

    def teardown(self):
        """With a healthy fleet, whatever has happened, the request comes to its end."""
        try:
            if hasattr(self, "task"):
                self.recover()
        finally:
            self.clock.stop()
            self.loop.close()

    def recover(self):
        self.pause_or_resume(None)
        for link in self.links():
            self.do(link.come_up)
        for _ in range(4 + MAX_TOKENS):
            self.workers_answer(None)
            self.prefill_ends(fails=False)
            self.decoders_step(first_only=False)
        assert not self.request.output.open
        self.an_ended_request_leaves_nothing_behind()


TestPlacement = PlacementMachine.TestCase
TestPlacement.settings = machine_settings(examples=400, steps=25)
