"""A request's prompt on a prefill worker, from its submit until a decode worker has its KV."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gateway.dispatch.choice import Choice
from gateway.dispatch.link import WorkerLink, new_key
from tidegate.protocol.commands import ChoiceStart, Submit
from tidegate.protocol.messages import Refusal


class RemotePrefill:
    """Owned by its request, which closes it on every way out.

    Nothing that goes wrong here fails the request: `source` stays None, and the decode worker computes
    the prompt itself.
    """

    def __init__(
        self,
        link: WorkerLink,
        submit: Submit,
        choices: list[Choice],
        on_verdict: Callable[[WorkerLink, Refusal | None], None],
        on_done: Callable[[bool], None],
    ) -> None:
        self.link = link
        self.done = False
        self.source: str | None = None  # the URL of its blocks
        self.generation = 0  # of the weights that computed them
        self._choices, self._on_verdict, self._on_done = choices, on_verdict, on_done
        self._key = link.last_chosen = new_key()
        link.submits[self._key] = self
        link.choices[self._key] = self, choices[0]
        link.submit(
            replace(
                submit,
                key=self._key,
                choices=[ChoiceStart(self._key, 0, 0, [])],
                sampling=replace(submit.sampling, max_tokens=0),
                handoff="give",
            )
        )

    def close(self) -> None:
        """Synchronous, like every abort."""
        if self.link.submits.pop(self._key, None):
            self.link.abort([self._key], "abort")

    def on_accepted(self) -> None:
        self._on_verdict(self.link, None)

    def on_refused(self, refusal: Refusal) -> None:
        self._on_verdict(self.link, refusal)
        self.on_lost()

    def on_output(self, choice: Choice, generation: int, version: str, output: list[Any]) -> None:
        extra = output[2]
        if "error" in extra:
            self.on_lost()
            return
        for each in self._choices:
            each.take_prompt_facts(extra)
        self.source, self.generation = self.link.blocks_url(self._key), generation
        self._finish(aborted=False)

    def on_end(self, choice: Choice, reason: str) -> None:
        self.close()
        self._finish(aborted=reason == "abort")

    def on_lost(self) -> None:
        self.source = None
        self.close()
        self._finish(aborted=False)

    def flush(self) -> None:
        """It has no output for the client."""

    def _finish(self, *, aborted: bool) -> None:
        if aborted or not self.done:
            self.done = True
            self._on_done(aborted)
