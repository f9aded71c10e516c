"""What a write adds to the fleet's history of updates. An id is the time of its beginning."""

from dataclasses import replace

from readiness.changes import Snapshot
from readiness.changes.adapters import LoadOutcome, outcome_of
from readiness.records import Intent, PastUpdate, Preparation, WeightsId


def entry_for_intent(fleet: Snapshot, intent: Intent, sender: str) -> PastUpdate | None:
    return (
        _ended_update(fleet, intent)
        or _replaced_boot_weights(fleet, intent)
        or _new_label(fleet, intent, sender)
        or _ended_load(fleet, intent)
        or _unloaded_adapter(fleet, intent, sender)
    )


def _ended_update(fleet: Snapshot, intent: Intent) -> PastUpdate | None:
    """The update that `intent` ends, if it ends one."""
    update = fleet.intent.update
    outcome = intent.outcome
    if not update or not outcome or outcome.update != update.id:
        return None
    entry = PastUpdate(
        began_at=update.id,
        result=outcome.result,
        message=outcome.message,
        version=intent.weights.version if outcome.result == "committed" else update.version,
        sources=update.paths,
        updating_ms=max(0, fleet.now - update.id),
        sent_by=update.sent_by,
    )
    if outcome.result == "committed":
        entry = _with_weights(entry, fleet.intent.weights, intent.weights)
    return _with_preparation(entry, update.preparation) if update.preparation else entry


def _replaced_boot_weights(fleet: Snapshot, intent: Intent) -> PastUpdate | None:
    weights = intent.weights
    if not intent.is_as_booted or weights.generation == fleet.intent.weights.generation:
        return None
    entry = PastUpdate(
        began_at=weights.generation,
        result="committed",
        message="a worker started on other files, and no worker held the weights before",
        version=weights.version,
        sources=weights.sources,
    )
    return _with_weights(entry, fleet.intent.weights, weights)


def _new_label(fleet: Snapshot, intent: Intent, sender: str) -> PastUpdate | None:
    """If `intent` gives the live weights one."""
    before, after = fleet.intent.weights, intent.weights
    if not before.same_tensors(after) or before.version == after.version:
        return None
    entry = PastUpdate(
        began_at=fleet.now,
        result="relabelled",
        message=f"they were {before.version!r}",
        version=after.version,
        sources=after.sources,
        revision=after.revision,
        sent_by=sender,
    )
    return _with_weights(entry, before, after)


def _ended_load(fleet: Snapshot, intent: Intent) -> PastUpdate | None:
    still_open = {load.id for load in intent.adapter_loads}
    load = next((each for each in fleet.intent.adapter_loads if each.id not in still_open), None)
    if not load:
        return None
    outcome = outcome_of(fleet, load)
    new = intent.adapter_named(load.name)
    is_committed = new is not None and new.generation == load.id
    is_replaced = any(each.name == load.name for each in intent.adapter_loads)
    if not outcome or is_replaced or (outcome.result == "loaded" and not is_committed):
        outcome = LoadOutcome("cancelled", "a later load or unload of that name took its place")
    entry = PastUpdate(
        began_at=load.id,
        result=outcome.result,
        message=outcome.message,
        version=load.version,
        sources=(load.source,) if load.source else (),
        preparing_ms=max(0, fleet.now - load.id),
        sent_by=load.sent_by,
        adapter=load.name,
    )
    if not new or not is_committed:
        return entry
    return replace(entry, version=new.version, fingerprint=new.fingerprint, revision=new.revision)


def _unloaded_adapter(fleet: Snapshot, intent: Intent, sender: str) -> PastUpdate | None:
    names = {adapter.name for adapter in intent.adapters}
    gone = next((each for each in fleet.intent.adapters if each.name not in names), None)
    if not gone or not sender:  # without one, --lora-modules has changed
        return None
    return PastUpdate(
        began_at=fleet.now,
        result="unloaded",
        version=gone.version,
        fingerprint=gone.fingerprint,
        sent_by=sender,
        adapter=gone.name,
    )


def entry_for_preparation(fleet: Snapshot, preparation: Preparation) -> PastUpdate | None:
    if not preparation.result or preparation.result == "unchanged":
        return None
    entry = PastUpdate(
        began_at=fleet.now,
        result=preparation.result,
        message=preparation.message,
        sources=preparation.paths,
        sent_by=preparation.sent_by,
    )
    return _with_preparation(entry, preparation)


def _with_weights(entry: PastUpdate, before: WeightsId, after: WeightsId) -> PastUpdate:
    replaced = replace(before, shard_stamps=())
    return replace(entry, fingerprint=after.fingerprint, tower=after.tower, replaced=replaced)


def _with_preparation(entry: PastUpdate, preparation: Preparation) -> PastUpdate:
    """The entry, as begun by its preparation."""
    return replace(
        entry,
        began_at=preparation.id,
        revision=preparation.revision,
        is_rollback=preparation.fingerprint is not None,
        preparing_ms=max(0, entry.began_at - preparation.id),
    )
