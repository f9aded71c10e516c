"""Images' files on their way to one worker, beside its link."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

import anyio

from gateway.dispatch.worker_client import LINK_ERRORS, WorkerClient
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal, SubmitRefused
from tidegate.runtime.tasks import run_in_background


@dataclass(slots=True)
class _Offer:
    first_choice: int  # by whose key the worker knows the submit
    files: dict[str, bytes]  # by digest
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class ImageUploads:
    def __init__(self, client: WorkerClient, on_failure: Callable[[SubmitRefused], None]) -> None:
        self._client = client
        self._on_failure = on_failure
        self._offers: dict[int, _Offer] = {}  # by the submit's key

    def offer(self, submit: Submit) -> None:
        files = {image.digest: image.file for image in chain.from_iterable(submit.images)}
        self._offers[submit.key] = _Offer(submit.choices[0].key, files)

    def send(self, submit_key: int, digests: list[str]) -> None:
        """The worker lacks these."""
        if offer := self._offers.get(submit_key):
            run_in_background(self._send(submit_key, offer, digests))

    def withdraw(self, submit_key: int) -> None:
        if offer := self._offers.pop(submit_key, None):
            offer.scope.cancel()

    async def _send(self, submit_key: int, offer: _Offer, digests: list[str]) -> None:
        with offer.scope:
            try:
                for digest in digests:
                    await self._client.put_image(offer.first_choice, digest, offer.files[digest])
            except (*LINK_ERRORS, KeyError) as error:
                message = f"an image did not reach its worker ({type(error).__name__})"
                self._on_failure(SubmitRefused(submit_key, Refusal("unavailable", message)))
