"""The gateway's end of a link: commands go out in order, and messages go to their requests.

It reconnects until it is closed. The HTTP side of it is in worker_client.py.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Literal, Protocol

import anyio

from gateway.dispatch.image_uploads import ImageUploads
from gateway.dispatch.outbox import Outbox
from gateway.dispatch.routing import PrefixAffinity
from gateway.dispatch.sockets import LinkBroken
from gateway.dispatch.worker_client import LINK_ERRORS, WorkerClient
from gateway.text.choice import Choice
from readiness.records import Intent, Report
from readiness.rules import can_decode
from readiness.view import HEARTBEATS_PER_LEASE, FleetView
from tidegate.protocol import messages
from tidegate.protocol.commands import Command, End, GiveBack, Submit
from tidegate.protocol.messages import Message, Refusal, Step
from tidegate.protocol.model import ModelCard
from tidegate.protocol.sampling import Extra
from tidegate.protocol.wire import Malformed
from tidegate.runtime.tasks import run_in_background

log = logging.getLogger("tidegate.link")

_RECONNECTS_PER_LEASE = 20
_CHECKS_PER_LEASE = 10


class Lost:
    """The link has gone down, and its worker ends all that it had of ours."""


Event = messages.Accepted | messages.SubmitRefused | messages.Ended | Malformed | Lost
# Hears what becomes of a submit. A link's task serves many callers, so a listener must not block,
# and whatever raises in it must fail its own request alone. That includes a panic in the
# tokenizer's Rust, which is no `Exception`.
Listener = Callable[[Event], None]


class OutputListener(Protocol):
    """Takes a submit's tokens. Like a `Listener`, it neither blocks nor raises."""

    def on_output(
        self, choice: Choice, step: Step, token: int | None, extra: Extra | None
    ) -> None: ...
    def flush(self) -> None:
        """No more output has arrived for now."""


class LinkOwner(Protocol):
    async def learn_model(self, card: ModelCard, worker: WorkerClient) -> None:
        """The link opens only after this has returned."""

    def on_link_changed(self) -> None:
        """It has come up or gone down, or its worker has a new report."""

    def on_room_changed(self) -> None: ...


class WorkerLink:
    def __init__(self, member: Report, view: FleetView, key: str | None, owner: LinkOwner) -> None:
        self.id = member.id
        self.client = WorkerClient(member.url, key, timeout=view.lease)
        self.card: ModelCard | None = None
        self.report: Report | None = None  # the worker's latest; None while the link is down
        self.error: str | None = None  # why it is down
        self.is_reopening = False  # it was up until just now, and no attempt to open it has failed
        self.epoch = 0  # of the newest intent that the worker has sent
        self.affinity = PrefixAffinity()
        self.last_chosen = 0
        self._view = view
        self._owner = owner
        self._submits: dict[int, Listener] = {}
        self._choices: dict[int, tuple[Listener, OutputListener, Choice]] = {}
        # The `Room` that its worker last sent, with what has come and gone since.
        self.room: int | None = None
        self.asked_back = 0  # the choices of each `GiveBack` that is on its way
        self._unanswered: dict[int, int] = {}  # the choices of each submit that is on its way
        self._others_load = 0  # the choices that other gateways have on the worker
        self._to_flush: dict[OutputListener, None] = {}  # an ordered set
        self._silent_checks = 0
        self._outbox = Outbox(self._intent_to_send)
        self._image_uploads = ImageUploads(self.client, on_failure=self._on_message)
        self._scope = anyio.CancelScope()  # cancelling the task instead can leak httpx's socket
        run_in_background(self._run())

    @property
    def load(self) -> int:
        return self._others_load + len(self._choices)

    @property
    def has_requests(self) -> bool:
        return bool(self._submits)

    @property
    def is_draining(self) -> bool:
        return self.report is not None and self.report.state == "draining"

    @property
    def is_lively(self) -> bool:
        """Whether its worker has been heard within about two heartbeats."""
        return self._silent_checks <= 2 * _CHECKS_PER_LEASE // HEARTBEATS_PER_LEASE

    def missing_feature(self, needed: tuple[str, ...]) -> str | None:
        """What a request needs that its worker doesn't report."""
        for feature in needed:
            if not self.report or feature not in self.report.features:
                return feature
        return None

    def blocks_url(self, key: int) -> str:
        return f"{self.client.link_url}/blocks/{key}"

    def choice_of(self, key: int) -> Choice:
        _, _, choice = self._choices[key]
        return choice

    def close(self) -> None:
        self._scope.cancel()
        self._lose()

    # Commands

    def submit(
        self, submit: Submit, choices: list[Choice], listener: Listener, output: OutputListener
    ) -> None:
        self._submits[submit.key] = listener
        for start, choice in zip(submit.choices, choices, strict=True):
            self._choices[start.key] = (listener, output, choice)
        self.last_chosen = submit.key
        if feature := self.missing_feature(submit.needed_features):
            refusal = Refusal("unavailable", f"a worker lacks {feature}")
            refused = messages.SubmitRefused(submit.key, refusal)
            asyncio.get_running_loop().call_soon(self._on_message, refused)
            return
        self.affinity.add(submit.prefix_hashes)
        if self.room is not None:
            self.room -= len(choices)
            self._unanswered[submit.key] = len(choices)
        if submit.images:
            self._image_uploads.offer(submit)
        self.send(submit)

    def end_choices(self, keys: list[int], reason: Literal["abort", "stop"] | None) -> None:
        """Drop whatever still comes for them. With no reason, the worker knows already."""
        for key in keys:
            del self._choices[key]
        if self.room is not None:
            self.room += len(keys)
        if keys and reason and self.report:
            self.send(End(keys, reason))

    def withdraw(self, submit_key: int, open_choices: list[int]) -> None:
        """Abort what is left of a submit, unless that has been done."""
        self._unanswered.pop(submit_key, None)
        self._image_uploads.withdraw(submit_key)
        if self._submits.pop(submit_key, None):
            self.end_choices(open_choices, "abort")

    def ask_back(self, choices: int) -> None:
        async def until_answered() -> None:
            # Its requests end before the acknowledgement, so they have found a worker by then.
            await self.delivered()
            self.asked_back -= choices

        if choices > 0:
            self.asked_back += choices
            self.send(GiveBack(choices))
            run_in_background(until_answered())

    def send(self, command: Command) -> None:
        self._outbox.add(command)

    def send_intent(self) -> None:
        """Each call carries our intent if the worker lacks it, so this only makes a call."""
        self._outbox.call_wanted.set()

    async def delivered(self) -> None:
        """Wait until the worker has the commands queued so far, or has been lost."""
        await self._outbox.delivered()

    def _intent_to_send(self) -> Intent | None:
        return self._view.intent if self._view.intent.epoch > self.epoch else None

    # The connection

    async def _run(self) -> None:
        async with contextlib.aclosing(self.client):
            with self._scope:
                while True:
                    try:
                        await self._connect()
                    except* Exception as errors:  # whatever a worker sends, the gateway lives on
                        self._log_failure(errors)
                    self._lose()
                    await anyio.sleep(self._view.lease / _RECONNECTS_PER_LEASE)

    async def _connect(self) -> None:
        self.card = await self.client.card()
        await self._owner.learn_model(self.card, self.client)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_for_silence)
            async with self.client.open_link() as batches:
                upload = self.client.link_route("/upload")
                tasks.start_soon(self._outbox.upload, upload, self._view.heartbeat)
                async for lines in batches:
                    self._silent_checks = 0
                    self._read(lines)
            raise LinkBroken("the worker closed the link")

    async def _watch_for_silence(self) -> None:
        """Checks are counted, not timed, so our own busy spells aren't blamed on the worker."""
        self._silent_checks = 0
        while self._silent_checks < _CHECKS_PER_LEASE:
            await anyio.sleep(self._view.lease / _CHECKS_PER_LEASE)
            self._silent_checks += 1
        raise LinkBroken("the worker has been silent for a lease")

    def _log_failure(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        if not self.error and not self.is_draining:
            fields = {"worker": self.id, "url": self.client.url, "cause": cause}
            trace = None if isinstance(error, LINK_ERRORS) else error
            log.warning("link down", extra={"fields": fields}, exc_info=trace)
        self.error = cause

    def _lose(self) -> None:
        self._flush()
        self.is_reopening = self.report is not None and can_decode(self.report)
        self.report = None
        self.room = None
        self._outbox.discard_all()
        for key in list(self._submits):
            if key in self._submits:  # else another assignment of its request has just failed
                self._submits[key](Lost())
        self._owner.on_link_changed()

    # Messages

    def _read(self, lines: list[bytes]) -> None:
        if self._scope.cancel_called:
            return
        # When steps have piled up, they come one by one, with no turn of the loop between.
        # Flushing on the next turn makes one write per stream for all of them.
        if not self._to_flush:
            asyncio.get_running_loop().call_soon(self._flush)
        for line in lines:
            for message in messages.decode(line, self._view.intent):
                if isinstance(message, Step):
                    self._on_step(message)
                else:
                    self._on_message(message)

    def _on_step(self, step: Step) -> None:
        for output in step.outputs:
            route = self._choices.get(output[0])
            if route:
                _, listener, choice = route
                listener.on_output(choice, step, output[1], output[2] if len(output) == 3 else None)
                self._to_flush[listener] = None

    def _flush(self) -> None:
        listeners = self._to_flush
        self._to_flush = {}
        for listener in listeners:
            listener.flush()

    def _on_message(self, message: Message | Malformed) -> None:
        """A message about a key that we no longer have is dropped: it crossed our abort."""
        match message:
            case messages.Accepted(key) if key in self._submits:
                self._unanswered.pop(key, None)
                self._submits[key](message)
            case messages.Acknowledged(number):
                self._outbox.acknowledge(number)
            case messages.SubmitRefused(key) if key in self._submits:
                self._submits[key](message)
            case messages.Ended(key) if key in self._choices:
                listener, _, _ = self._choices[key]
                listener(message)
            case messages.ImagesMissing(key, digests):
                self._image_uploads.send(key, digests)
            case messages.Room(choices):
                self.room = choices - sum(self._unanswered.values())
                self._owner.on_room_changed()
            case messages.PrefixesSeen(hashes):
                self.affinity.add(hashes)
            case messages.NewIntent(intent):
                self.epoch = intent.epoch
                self._view.learn(intent)
            case messages.Heartbeat():
                self._on_heartbeat(message)
            case Malformed():
                self._on_malformed(message)

    def _on_heartbeat(self, heartbeat: messages.Heartbeat) -> None:
        if heartbeat.report.id != self.id:
            raise LinkBroken("another worker has taken its address")
        changed = heartbeat.report != self.report
        self.report = heartbeat.report
        self.is_reopening = False
        self.error = None
        self._others_load = max(0, heartbeat.choices_held - len(self._choices))
        if changed:
            self._owner.on_link_changed()
            self._owner.on_room_changed()  # it may have begun to serve, or to drain

    def _on_malformed(self, message: Malformed) -> None:
        fields = {"worker": self.id, "cause": message.cause}
        log.warning("a message is malformed", extra={"fields": fields})
        for key in message.keys:
            if key in self._submits:
                self._submits[key](message)
            elif key in self._choices:
                listener, _, _ = self._choices[key]
                listener(message)
