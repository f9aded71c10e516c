"""Every way the intent can change, as pure functions from a snapshot to the next intent.

A function returns the snapshot's own intent when there is nothing to record, and raises one of
`readiness.refusals` when the change is not allowed now. Nothing is ever queued.
"""

from readiness.changes.snapshot import Snapshot as Snapshot
