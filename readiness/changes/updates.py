"""Which weights the fleet has: the first ones, and each update from its start to its end."""

from collections.abc import Sequence
from dataclasses import replace

from readiness.changes.groups import check_group_can_carry
from readiness.changes.labels import guard_label
from readiness.changes.rollback import roll_back
from readiness.changes.snapshot import Snapshot, open_preparation
from readiness.records import (
    BOOT_WEIGHTS,
    Broadcast,
    CheckpointPart,
    ForeignPart,
    Group,
    Intent,
    Model,
    Outcome,
    Part,
    PassthroughPart,
    PastUpdate,
    Preparation,
    Rival,
    Tower,
    Update,
    WeightsId,
    without_list,
)
from readiness.refusals import Conflict, Unavailable


def claim_fleet(
    fleet: Snapshot,
    model: Model,
    fingerprint: str,
    shard_stamps: tuple[str, ...] = (),
    tower: Tower | None = None,
) -> Intent:
    """A starting worker names the fleet's model and boot weights, if that displaces nothing."""
    intent = fleet.intent
    weights = WeightsId(fingerprint=fingerprint, shard_stamps=shard_stamps, tower=tower)
    are_the_fleets = intent.weights.same_fingerprints(weights)
    if intent.model == model and are_the_fleets:
        return intent
    generation = intent.weights.generation
    held_by_a_member = any(report.generation == generation for report in fleet.reports.values())
    dropped_for_a_sleep = intent.sleep and fleet.reports
    if held_by_a_member or dropped_for_a_sleep or not intent.is_as_booted or intent.update:
        return intent
    if are_the_fleets:
        return fleet.changed(model=model)
    if intent.model and intent.model.digest != model.digest and _has_loaded_adapters(intent):
        return intent
    if intent.model:
        # Tokens of the weights before may have gone out, and their streams may go on with these.
        is_same_text = intent.weights.fingerprint == fingerprint
        version = f"boot-{(tower.fingerprint if tower and is_same_text else fingerprint)[:8]}"
        weights = replace(
            weights, generation=fleet.next_epoch, version=version, sources=(BOOT_WEIGHTS,)
        )
    return fleet.changed(model=model, weights=weights)


def _has_loaded_adapters(intent: Intent) -> bool:
    """Like weights that someone has chosen, they tie a fleet to its model."""
    return any(not adapter.is_module for adapter in intent.adapters)


def with_sender(fleet: Snapshot, intent: Intent, sender: str) -> Intent:
    """If `intent` begins an update, say whose it is."""
    if not intent.update or intent.update.id == fleet.intent.last_update:
        return intent
    return replace(intent, update=replace(intent.update, sent_by=sender))


def start_update(fleet: Snapshot, timeout: int, renew_within: int | None = None) -> Intent:
    """A second start may be a retry or another trainer, and nothing tells the two apart.

    If it shared the open update, two trainers could each fill half of it. So it takes the place of
    an empty update under a new id, and calls that carry the old id are refused.
    """
    update = fleet.intent.update
    if not update or update.parts or update.commit:
        return fleet.changed(update=_new_update(fleet, timeout, renew_within))
    outcome = Outcome(update.id, "cancelled", "a later start took its place")
    rival = Rival(update.id, update.deadline, update.sent_by)
    emptied = replace(fleet, intent=replace(fleet.intent, update=None, rival=rival))
    return emptied.changed(update=_new_update(emptied, timeout, renew_within), outcome=outcome)


def renew_update(fleet: Snapshot, update_id: int, renew_within: int) -> Intent:
    """Its trainer is alive. That is no progress, so the deadline stays where it is."""
    update = fleet.open_update(update_id)
    return fleet.changed(update=replace(update, renew_by=fleet.now + renew_within))


def update_from_disk(
    fleet: Snapshot,
    timeout: int,
    path: str,
    version: str | None,
    history: Sequence[PastUpdate] | None = None,
) -> Intent:
    """Start, stage and commit as one record, so that it completes without its caller.

    With a `history`, the label must not name other weights. Only the workers can tell what a
    checkpoint holds, so the update's end compares that.
    """
    preparation = open_preparation(fleet.preparation, fleet.intent)
    is_fresh = preparation is not None and preparation.pinned and not preparation.fingerprint
    if preparation and is_fresh and preparation.paths == (path,):
        update = prepared_update(fleet, timeout, preparation, version)
    else:
        update = _new_update(fleet, timeout)
        update = replace(update, parts=(CheckpointPart(path),), commit=True, version=version)
    return fleet.changed(update=guard_label(update, fleet.intent, history))


def prepared_update(
    fleet: Snapshot, timeout: int, preparation: Preparation, version: str | None
) -> Update:
    parts = tuple(CheckpointPart(path) for path in preparation.paths)
    update = _new_update(fleet, timeout)
    return replace(update, parts=parts, commit=True, version=version, preparation=preparation)


def update_from_broadcast(
    fleet: Snapshot, timeout: int, part: Part, group_id: int, version: str | None
) -> Intent:
    """Likewise one record."""
    opened = _with_update(fleet, _new_update(fleet, timeout))
    intent = add_part(opened, None, part, group_id)
    assert intent.update
    return replace(intent, update=replace(intent.update, commit=True, version=version))


def start_training_step(fleet: Snapshot, timeout: int) -> Intent:
    intent = start_update(fleet, timeout)
    assert intent.update
    return replace(intent, update=replace(intent.update, is_training_step=True))


def add_to_training_step(fleet: Snapshot, timeout: int, part: Part, version: str | None) -> Intent:
    """Within a pause, the first part starts the step."""
    update = fleet.intent.update
    sleep = fleet.intent.sleep
    is_paused = sleep.paused if sleep else fleet.intent.pause  # a wake commits nothing
    if not update and not is_paused:
        message = "nothing would commit this; call /pause_generation or /begin_weight_update first"
        raise Conflict(message)
    if not update or not update.is_training_step:
        update = replace(_new_update(fleet, timeout), is_training_step=True)
    labelled = replace(update, version=version or update.version)
    return add_part(_with_update(fleet, labelled), None, part)


def add_part(
    fleet: Snapshot, update_id: int | None, part: Part, group_id: int | None = None
) -> Intent:
    update = fleet.open_update(update_id)
    if update.commit:
        raise Conflict(f"update {update.id} is already being committed")
    _check_part(fleet, update, part, has_id=update_id is not None)
    if update_id is None:
        update = replace(update, has_part_without_id=True)
    if isinstance(part, ForeignPart) and not update.parts:
        update = _without_newcomers(update, fleet.intent.group_named(part.group_name))
        fleet = _with_update(fleet, update)
    if isinstance(part, Broadcast):
        check_group_can_carry(fleet, part, group_id)
    is_passthrough = isinstance(part, PassthroughPart)
    if any(isinstance(earlier, PassthroughPart) != is_passthrough for earlier in update.parts):
        raise Conflict("an update can't mix a transfer in place with other parts")
    if is_passthrough and not (fleet.intent.pause and fleet.all_frozen()):
        raise Conflict("this transfer writes the live weights in place; call /pause first")
    if not any(each.cut_off for each in fleet.participants().values()):
        # Every process parses the intent at each change, on the loop that carries its tokens.
        part = without_list(part)
    extended = replace(update, parts=(*update.parts, part), deadline=fleet.now + update.timeout)
    return fleet.changed(update=extended, finishing=fleet.intent.finishing and not is_passthrough)


def finish_update(
    fleet: Snapshot, update_id: int | None, version: str | None, partial: bool
) -> Intent:
    intent = fleet.intent
    outcome = intent.outcome
    if not intent.update and outcome and update_id in (None, outcome.update):
        if outcome.result != "committed":
            raise Conflict(f"update {outcome.update} was rolled back: {outcome.message}")
        _check_same_label(intent.weights.version, version)
        return intent
    update = fleet.open_update(update_id)
    if update.commit:
        _check_same_label(update.version, version)
        return intent
    _check_finish(update, has_id=update_id is not None, partial=partial)
    deadline = fleet.now + update.timeout
    version = version or update.version
    # After a rollback, the later buckets of a step open another, which lacks the earlier ones.
    partial = partial and not update.is_training_step
    finished = replace(update, commit=True, partial=partial, version=version, deadline=deadline)
    return fleet.changed(update=finished)


def cancel_update(fleet: Snapshot, update_id: int | None) -> Intent:
    """With no id, its caller says that every trainer that has started is gone."""
    rival = None if update_id is None else fleet.intent.rival
    if not fleet.intent.update:
        return fleet.intent if rival == fleet.intent.rival else fleet.changed(rival=rival)
    update = fleet.open_update(update_id)
    cancelled = roll_back(fleet, Outcome(update.id, "cancelled", "it was cancelled"))
    return replace(cancelled, rival=rival)


def _new_update(fleet: Snapshot, timeout: int, renew_within: int | None = None) -> Update:
    other = fleet.intent.update
    if other:
        message = (
            f"update {other.id} is in progress; if its trainer has died, roll it back with "
            "POST /cancel_weight_update or `tidegate update --cancel`"
        )
        raise Conflict(message, "update_leased" if other.renew_by else None)
    if fleet.intent.sleep and fleet.intent.sleep.level:
        raise Conflict("the weights are asleep; call /wake_up?tags=weights first", "sleeping")
    if not fleet.reports or not fleet.intent.model:
        raise Unavailable("the fleet has no workers")
    rival = fleet.intent.rival
    return Update(
        id=fleet.next_epoch,
        members=tuple(sorted(fleet.reports)),
        timeout=timeout,
        deadline=fleet.now + timeout,
        renew_by=fleet.now + renew_within if renew_within else 0,
        rival=rival if rival and fleet.now <= rival.until else None,
    )


def _with_update(fleet: Snapshot, update: Update | None) -> Snapshot:
    return replace(fleet, intent=replace(fleet.intent, update=update))


def _without_newcomers(update: Update, group: Group | None) -> Update:
    """Other servers' trainers form their group once. A later worker gets the result from a peer."""
    if group and set(group.members) < set(update.members):
        return replace(update, members=group.members)
    return update


def _check_same_label(label: str | None, asked: str | None) -> None:
    """A trainer may repeat its finish call, but not to change its mind."""
    if asked not in (None, label):
        raise Conflict(f"the update was already finished under another label than {asked!r}")


# Keeping two trainers' tensors apart when their calls carry no update's id
#
# A start that takes another's place may come from a restarted trainer or from a second one, and
# nothing tells which. If the first is alive, it sends its parts into whichever update is open. So
# until its own update would have timed out, calls with no id must prove to have one sender.


def _check_part(fleet: Snapshot, update: Update, part: Part, *, has_id: bool) -> None:
    if not update.rival or not update.parts:
        return
    if has_id and not update.has_part_without_id:
        return
    both_lack_ids = update.has_part_without_id and not has_id
    if not both_lack_ids or not _have_one_sender(fleet, update.rival, (*update.parts, part)):
        raise _id_required(update, "this part comes from the trainer that sent the earlier ones")


def _check_finish(update: Update, *, has_id: bool, partial: bool) -> None:
    """Whoever sends any other finish, it commits a whole model or nothing."""
    if update.rival and partial and not has_id:
        raise _id_required(update, "this partial finish comes from the trainer that sent the parts")


def _have_one_sender(fleet: Snapshot, rival: Rival, parts: tuple[Part, ...]) -> bool:
    """A group carries only its own trainer's tensors, and forming it anew ends the update."""
    if any(isinstance(part, CheckpointPart) for part in parts):
        return len(set(parts)) == 1
    names = {part.group_name for part in parts if isinstance(part, Broadcast)}
    if len(names) == 1:
        return True
    # A trainer with a group for each pipeline stage forms them all before it starts.
    groups = map(fleet.intent.group_named, names)
    return all(group and group.id > rival.update for group in groups)


def _id_required(update: Update, claim: str) -> Conflict:
    assert update.rival
    starter = f" by {update.rival.sent_by}" if update.rival.sent_by else ""
    message = (
        f"an earlier start{starter} was never finished, so nothing shows that {claim}; "
        "send the start's update_id with every call, or, if the earlier trainer has died, "
        "POST /cancel_weight_update and start again"
    )
    return Conflict(message, "update_id_required")
