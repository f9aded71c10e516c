"""Every way the intent can change, as pure functions from a snapshot to the next intent.

A function returns the snapshot's own intent when there is nothing to record, and raises one of
`readiness.refusals` when the change is not allowed now. Nothing is ever queued.
"""

# TRANSITION
from readiness.changes.pauses import holds_of as holds_of
from readiness.changes.pauses import pause as pause
from readiness.changes.pauses import resume as resume
from readiness.changes.saves import SavedFolder as SavedFolder
from readiness.changes.snapshot import Snapshot as Snapshot
from readiness.changes.snapshot import open_preparation as open_preparation
from readiness.changes.updates import claim_fleet as claim_fleet
from readiness.refusals import ControlError as Refused  # noqa: F401
