"""Sleep is a pause that also gives memory back.

While the intent has a sleep it has a pause too. Each change here takes a new `pause_epoch`, which
orders it among the pauses and resumes.
"""

from dataclasses import replace

from readiness.changes.pauses import begin_pause, holds_of, resume, with_holds
from readiness.changes.snapshot import Snapshot
from readiness.records import Intent, MemoryState, PauseHold, PauseMode, Report, Sleep
from readiness.refusals import Conflict, Impossible


def fall_asleep(
    fleet: Snapshot, mode: PauseMode | None, kv_cache: bool, level: int, sender: str = ""
) -> Intent:
    """`level` is that of the weights. Without a `mode`, requests fare as the fleet's pause says."""
    intent = fleet.intent
    for report in fleet.reports.values():
        if report.memory.obstacle:
            raise Impossible(f"worker {report.id} can't sleep: {report.memory.obstacle}")
    if level and intent.update:
        raise Conflict(f"update {intent.update.id} is in progress; finish or cancel it first")
    before = intent.sleep or Sleep(paused=bool(intent.pause))
    sleep = replace(before, kv_cache=before.kv_cache or kv_cache, level=max(before.level, level))
    paused = begin_pause(fleet, mode or intent.pause or "keep", clear_cache=True)
    holds = holds_of(intent)
    if not intent.sleep:
        holds = (*holds, PauseHold(fleet.next_epoch, sender, is_sleep=True))
    return with_holds(replace(paused, sleep=sleep), holds)


def wake_up(fleet: Snapshot, *, kv_cache: bool, weights: bool, resumes: bool) -> Intent:
    """With `resumes`, a call that leaves nothing asleep ends any other pause too."""
    sleep = fleet.intent.sleep
    if not sleep:
        return resume(fleet) if resumes else fleet.intent
    if kv_cache:
        sleep = replace(sleep, kv_cache=False)
    if weights:
        sleep = replace(sleep, level=0)
    if resumes and sleep.memory == MemoryState.AWAKE:
        sleep = replace(sleep, paused=False)
    holds = tuple(hold for hold in holds_of(fleet.intent) if hold.is_sleep or sleep.paused)
    return with_holds(fleet.changed(sleep=sleep, pause_epoch=fleet.next_epoch), holds)


# Following the workers


def is_waking(intent: Intent) -> bool:
    return intent.sleep is not None and intent.memory == MemoryState.AWAKE


def has_followed(intent: Intent, report: Report) -> bool:
    """Whether a member has done what it can to hold just the memory that the intent wants."""
    if report.epoch < intent.pause_epoch:
        return False
    memory = report.memory
    if memory.obstacle:
        return True
    if memory.error:
        return memory.failed_epoch >= intent.pause_epoch
    return memory.state == intent.memory


def end_wake(fleet: Snapshot) -> Intent | None:
    """The pause outlasts a wake, since kept requests would fail if no worker could take them."""
    intent = fleet.intent
    reports = fleet.reports.values()
    if not intent.sleep or not is_waking(intent):
        return None
    if not all(has_followed(intent, report) for report in reports):
        return None
    awake = [report for report in reports if not report.memory.error]
    if reports and not awake:
        return None
    catching_up = any(report.state == "stale" and not report.error for report in awake)
    if catching_up and not intent.update:
        return None
    woken = fleet.changed(sleep=None, pause_epoch=fleet.next_epoch)
    if intent.sleep.paused:
        return with_holds(woken, tuple(hold for hold in holds_of(intent) if not hold.is_sleep))
    return replace(woken, pause=None, finishing=False, holds=())
