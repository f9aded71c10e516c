"""A request may go to any worker, so all of a fleet's workers must answer alike.

The first worker names the fleet's model. Each report also lists the settings that shape its
worker's answers, and when that arrived. Of two workers that differ, the later one exits.
"""

import contextlib
from dataclasses import replace

from engine_worker.checkpoints.shards import is_mix
from engine_worker.checkpoints.text_differences import describe_text, differences
from engine_worker.membership.backend import LoadedBackend
from engine_worker.membership.member import Member
from engine_worker.updates.target import BootWeights
from readiness.changes import Snapshot, updates
from readiness.records import Intent, Report
from readiness.refusals import ControlError
from readiness.view import FleetView
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.worker_settings import WorkerSettings


class Agreement:
    def __init__(
        self, worker_id: str, loaded: LoadedBackend, view: FleetView, settings: WorkerSettings
    ) -> None:
        card = loaded.card
        self._settings = describe_text(loaded.tokenizer, card.eos_token_ids, card.sampling_defaults)
        if card.logprobs_mode:
            self._settings["--logprobs-mode"] = card.logprobs_mode
        self._settings["--deterministic"] = "on" if settings.deterministic else "off"
        if loaded.quantization:
            self._settings["quantization"] = loaded.quantization
        if settings.deterministic:
            # The record tells these two apart, though the CPU gives both the same bits.
            is_auto = card.device == "cpu" and settings.dtype == "auto"
            dtype = "auto" if is_auto else card.dtype
            self._settings["--dtype"] = f"{dtype} on {card.device}"
        self._worker_id = worker_id
        self._view = view
        self._arrived_at = 0

    @property
    def checked(self) -> bool:
        """Until then the worker takes no lease, so one that differs gets no traffic."""
        return self._arrived_at > 0

    def add_to(self, report: Report) -> Report:
        return replace(report, answer_settings=self._settings, arrived_at=self._arrived_at)

    async def run(self) -> None:
        """Raises Fatal. It goes on checking, since two workers may join at the same moment."""
        while True:
            fleet = self._view.snapshot
            if fleet.now:
                arrived_at = self._arrived_at or fleet.now
                for member in fleet.reports.values():
                    self._check_against(member, arrived_at)
                if not self.checked:
                    self._arrived_at = arrived_at
                    self._view.wake()
            await self._view.next_cycle()

    def _check_against(self, member: Report, arrived_at: int) -> None:
        came_earlier = (member.arrived_at, member.id) < (arrived_at, self._worker_id)
        # One that an operator has drained may return. One that is exiting can't.
        is_exiting = member.state == "draining" and member.id not in self._view.intent.drained
        if not came_earlier or is_exiting:
            return
        difference = differences(self._settings, member.answer_settings)
        if difference:
            raise Fatal(
                f"this worker would answer differently from worker {member.id}: it has "
                f"{difference}; stop the fleet's workers and wait a lease, or use another --fleet"
            )


async def claim_fleet(view: FleetView, member: Member, boot: BootWeights, name: str) -> None:
    """Record this worker's model whenever the fleet has none to keep. Raises if it has another."""

    def claim(fleet: Snapshot) -> Intent:
        claimed = updates.claim_fleet(
            fleet, member.model, boot.fingerprint, boot.shard_stamps, boot.tower
        )
        replaced = fleet.intent.weights
        if claimed.weights != replaced and is_mix(boot.shard_stamps, replaced.shard_stamps):
            raise Fatal(
                f"{boot.folder} is half saved: only some of its shards have changed since "
                "the fleet read it; wait for the save to end, or `touch` every shard"
            )
        return claimed

    while True:
        if view.trusted and not member.current:
            with contextlib.suppress(ControlError):
                served = (await view.record(claim)).model
                if served and served != member.model:
                    raise Fatal(
                        f"fleet {name!r} serves {served.name!r} ({served.digest}), "
                        f"not {member.model.name!r} ({member.model.digest}); "
                        "choose another --fleet, or give `tidegate serve` --fresh"
                    )
        await view.next_cycle()
