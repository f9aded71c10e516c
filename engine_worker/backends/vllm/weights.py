"""Which weights vLLM holds, and how it comes to hold others.

We set vLLM's weight version to a tag of our own, which a restart resets. Reading it back therefore
shows whether vLLM still is as we left it. While weights are being written the tag says so, in case
the sidecar dies meanwhile and another one takes over.
"""

import logging
from dataclasses import dataclass

from engine_worker.backends.vllm.controls import Controls
from engine_worker.backends.vllm.server import Server
from engine_worker.backends.vllm.spool import Files, Spool
from engine_worker.backends.vllm.streams import Streams
from engine_worker.backends.vllm.transfer import Transfer
from engine_worker.backends.vllm.upstream import UpstreamError
from engine_worker.membership.backend import Membership
from engine_worker.updates.target import PendingCommit
from tidegate.runtime.threads import in_thread

log = logging.getLogger("tidegate.vllm")

_JUST_STARTED = "default"
_WRITING = "tidegate:writing"


def tag_of(generation: int, fingerprint: str) -> str:
    return f"tidegate:{generation}:{fingerprint}"


@dataclass(frozen=True)
class LiveWeights:
    membership: Membership
    controls: Controls
    streams: Streams
    spool: Spool
    transfer: Transfer

    async def commit(self, pending: PendingCommit) -> None:
        tag = tag_of(pending.weights.generation, pending.weights.fingerprint)
        self.streams.set_flowing(False)
        self.streams.before_commit()
        try:
            if isinstance(pending.staged, Files):
                await self._reload(pending.staged, tag)
            elif self.transfer.complete and await self.controls.read_tag() == _WRITING:
                await self.controls.set_tag(tag)
            else:
                raise UpstreamError("vLLM has restarted since the transfer", 500)
        except UpstreamError as error:
            self.lose(str(error))
            return
        pending.staged.commit()
        self.streams.tag = tag
        self.membership.committed(pending)

    async def restore(self, seen_tag: str, server: Server) -> None:
        """vLLM has another tag than ours. Give it the live weights again, or count them lost."""
        files = self.spool.live
        if seen_tag == _WRITING:
            self.transfer.open = True  # an earlier sidecar may have died in the middle of one
        if not files:
            self.lose("vLLM has restarted, and no files hold its weights")
            self.transfer.forget()
            await self.mark_as_writing()
        elif not files.is_intact():
            self.lose(f"{files.folder} has changed, so vLLM may have started on other weights")
            await self.mark_as_writing()
        elif seen_tag == _JUST_STARTED and await self._started_on(files, server):
            await self.controls.set_tag(self.streams.tag)
        else:
            try:
                await self._reload(files, self.streams.tag)
            except UpstreamError as error:
                if error.status is None:
                    raise  # vLLM is down again, which says nothing of the files
                self.lose(str(error))

    async def _started_on(self, files: Files, server: Server) -> bool:
        return files is self.spool.boot and await in_thread(lambda: server.started_on(files))

    def lose(self, cause: str) -> None:
        log.warning("vLLM's weights are unknown", extra={"fields": {"cause": cause}})
        self.forget()
        self.membership.lost_weights(cause)

    def forget(self) -> None:
        self.spool.hold(None)
        self.streams.tag = _WRITING

    async def mark_as_writing(self) -> None:
        await self.controls.set_tag(_WRITING)

    async def _reload(self, files: Files, tag: str) -> None:
        await self.controls.pause()
        await self.mark_as_writing()
        await self.transfer.abandon()
        await self.controls.reload_weights(files.folder)
        await self.controls.set_tag(tag)
