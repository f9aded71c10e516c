"""A fleet serves one model, which its first worker names."""

import contextlib

from engine_worker.membership.member import Member
from readiness import changes
from readiness.changes import Refused, Snapshot
from readiness.records import Intent
from readiness.view import FleetView
from tidegate.runtime.lifetime import Fatal


async def claim_fleet(view: FleetView, member: Member, boot_fingerprint: str, name: str) -> None:
    """Record this worker's model whenever the fleet has none to keep. Raises if it has another."""

    def claim(fleet: Snapshot) -> Intent:
        return changes.claim_fleet(fleet, member.model, boot_fingerprint)

    while True:
        if view.trusted and not member.current:
            with contextlib.suppress(Refused):
                served = (await view.record(claim)).model
                if served and served != member.model:
                    raise Fatal(
                        f"fleet {name!r} serves {served.name!r} ({served.digest}), "
                        f"not {member.model.name!r} ({member.model.digest}); "
                        "choose another --fleet"
                    )
        await view.next_cycle()
