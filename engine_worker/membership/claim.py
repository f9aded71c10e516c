"""A fleet serves one model, which its first worker names."""

import contextlib

from engine_worker.checkpoints.shards import is_mix
from engine_worker.membership.backend import LoadedBackend
from engine_worker.membership.member import Member
from readiness import changes
from readiness.changes import Refused, Snapshot
from readiness.records import Intent
from readiness.view import FleetView
from tidegate.runtime.lifetime import Fatal


async def claim_fleet(view: FleetView, member: Member, loaded: LoadedBackend, name: str) -> None:
    """Record this worker's model whenever the fleet has none to keep. Raises if it has another."""

    def claim(fleet: Snapshot) -> Intent:
        stamps = loaded.boot_shard_stamps
        claimed = changes.claim_fleet(fleet, member.model, loaded.boot_fingerprint, stamps)
        replaced = fleet.intent.weights
        if claimed.weights != replaced and is_mix(stamps, replaced.shard_stamps):
            raise Fatal(
                f"{loaded.boot_folder} is half saved: only some of its shards have changed since "
                "the fleet read it; wait for the save to end, or `touch` every shard"
            )
        return claimed

    while True:
        if view.trusted and not member.current:
            with contextlib.suppress(Refused):
                served = (await view.record(claim)).model
                if served and served != member.model:
                    raise Fatal(
                        f"fleet {name!r} serves {served.name!r} ({served.digest}), "
                        f"not {member.model.name!r} ({member.model.digest}); "
                        "choose another --fleet, or give `tidegate serve` --fresh"
                    )
        await view.next_cycle()
