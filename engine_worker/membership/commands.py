"""Carrying out a gateway's commands."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import chain

from engine_worker.membership.backend import Backend
from engine_worker.membership.images import ImageFiles
from engine_worker.membership.links import Link, Links
from engine_worker.membership.member import Member
from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import SequenceId
from tidegate.protocol.commands import Command, End, GiveBack, HandOff, Submit
from tidegate.protocol.messages import (
    Accepted,
    Ended,
    ImagesMissing,
    PrefixesSeen,
    Refusal,
    SubmitRefused,
)
from tidegate.protocol.prompts import UnreadPrompt
from tidegate.protocol.sampling import GrammarSource
from tidegate.protocol.wire import Malformed
from tidegate.runtime.tasks import run_in_background

log = logging.getLogger("tidegate.link")

_INTERNAL_ERROR = Refusal("invalid", "internal error; the worker's log has the cause")

# Makes held sequences follow a grammar, or says why it is unusable.
Constrain = Callable[[SequenceQueue, list[Sequence], GrammarSource], Awaitable[Refusal | None]]


@dataclass
class CommandHandler:
    member: Member
    backend: Backend
    links: Links
    constrain: Constrain
    vocab_size: int
    image_files: ImageFiles = field(default_factory=ImageFiles)

    def handle(self, link: Link, command: Command | Malformed) -> None:
        """Never raises, since the commands after this one in its call belong to other callers."""
        try:
            self._carry_out(link, command)
        except Exception:
            self._give_up(link, command)

    def _carry_out(self, link: Link, command: Command | Malformed) -> None:
        match command:
            case Submit():
                self._submit(link, command)
            case End():
                if command.reason == "abort":  # which is always of a whole submit
                    link.backlogs.drop(command.keys)
                self.member.end(_ids(link, command.keys), command.reason)
            case HandOff():
                self._take_over(link, command)
            case GiveBack():
                self.member.give_back(link.id, command.choices)
            case Malformed():
                self._fail(link, command)

    def _submit(self, link: Link, submit: Submit) -> None:
        flaw = self._flaw(link, submit)
        refusal = flaw or self.member.refusal(submit) or self.backend.refusal(submit)
        if refusal:
            link.send(SubmitRefused(submit.key, refusal))
            return
        sequences = self.member.hold(link.id, submit, time.monotonic())
        if submit.images:
            missing, have_come = self.image_files.fill(sequences[0].id, submit)
            if missing:
                link.send(ImagesMissing(submit.key, missing))
            run_in_background(self._prepare_and_accept(link, submit, sequences, have_come))
        elif submit.sampling.grammar:
            run_in_background(self._prepare_and_accept(link, submit, sequences))
        else:
            self._accept(link, submit, sequences)

    def _take_over(self, link: Link, handoff: HandOff) -> None:
        ids = _ids(link, handoff.keys)
        url = handoff.url
        for sequence in filter(None, map(self.member.queue.sequences.get, ids)):
            if sequence.adapter and sequence.adapter.generation != handoff.adapter_generation:
                url = None
        self.member.take_over(ids, url, handoff.generation)
        self.backend.wake()

    def _flaw(self, link: Link, submit: Submit) -> Refusal | None:
        """What no gateway should send. Left alone, it could break the device for good."""
        ids = set(_ids(link, [choice.key for choice in submit.choices]))
        if len(ids) < len(submit.choices) or any(id in self.member.queue.sequences for id in ids):
            return _malformed("a choice's key is taken")
        prompts = []
        for prompt in submit.prompts:
            if isinstance(prompt, UnreadPrompt):
                prompt.vocab_size = self.vocab_size  # it is checked when it is read
            else:
                prompts.append(prompt)
        biased = [token for token, _ in submit.sampling.logit_bias]
        outputs = (choice.output for choice in submit.choices)
        for tokens in chain(prompts, outputs, [biased, submit.sampling.logprob_token_ids]):
            if tokens and (min(tokens) < 0 or max(tokens) >= self.vocab_size):
                return _malformed(f"a token is outside the vocabulary of {self.vocab_size}")
        return None

    async def _prepare_and_accept(
        self,
        link: Link,
        submit: Submit,
        sequences: list[Sequence],
        files_have_come: asyncio.Future[bool] | None = None,
    ) -> None:
        try:
            if files_have_come and not await files_have_come:
                return  # its choices have ended, and the gateway has been told
            refusal = await self._prepare(submit, sequences)
            # A pause may have begun meanwhile.
            refusal = refusal or self.member.refusal(submit, already_held=len(sequences))
            if refusal:
                link.send(SubmitRefused(submit.key, refusal))
                for sequence in sequences:
                    self.member.queue.finish(sequence.id)
            else:
                self._accept(link, submit, sequences)
        except Exception:
            self._give_up(link, submit)

    async def _prepare(self, submit: Submit, sequences: list[Sequence]) -> Refusal | None:
        choices_of: dict[int, list[Sequence]] = {}
        for start, sequence in zip(submit.choices, sequences, strict=True):
            if submit.images and submit.images[start.prompt]:
                choices_of.setdefault(start.prompt, []).append(sequence)
        for prompt, choices in choices_of.items():
            if refusal := await self.backend.prepare_images(choices, submit.images[prompt]):
                return refusal
        grammar = submit.sampling.grammar
        return await self.constrain(self.member.queue, sequences, grammar) if grammar else None

    def _accept(self, link: Link, submit: Submit, sequences: list[Sequence]) -> None:
        if submit.handoff != "take":  # those wait for a HandOff
            self.member.admit(sequences, moved=submit.continuation and not submit.handoff)
            self.backend.wake()
        link.send(Accepted(submit.key))
        if submit.prefix_hashes:
            for other in self.links:
                if other is not link:
                    other.send(PrefixesSeen(submit.prefix_hashes))

    def _fail(self, link: Link, command: Malformed) -> None:
        log.warning("a command is malformed", extra={"fields": {"cause": command.cause}})
        for key in command.keys:
            if (link.id, key) in self.member.queue.sequences:
                self.member.end([(link.id, key)], "error")
            else:
                link.send(SubmitRefused(key, _malformed(command.cause)))

    def _give_up(self, link: Link, command: Command | Malformed) -> None:
        """After an exception, answer the command's request and free what it holds."""
        log.exception("a command failed")
        if isinstance(command, GiveBack):
            return
        if isinstance(command, Submit):
            link.send(SubmitRefused(command.key, _INTERNAL_ERROR))
            keys = [choice.key for choice in command.choices]
        else:
            keys = command.keys
        for id in _ids(link, keys):
            try:
                self.member.end([id], "error")
            except Exception:  # ending a sequence may be the very thing that raises
                link.send(Ended(id[1], "error"))


def _ids(link: Link, keys: list[int]) -> list[SequenceId]:
    return [(link.id, key) for key in keys]


def _malformed(flaw: str) -> Refusal:
    return Refusal("invalid", f"the gateway's command is malformed: {flaw}")
