"""Loading and unloading adapters.

A load is recorded, every member prepares it, and whichever process sees that first commits it.
Loads of different names are independent of each other, and of pauses and updates. Only the commit
of a name that is in use changes what is being served, so only that withdraws readiness.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from readiness.changes.snapshot import Snapshot
from readiness.records import AdapterAttempt, AdapterId, AdapterLoad, Intent, Report
from readiness.refusals import Impossible, Unavailable, UnknownAdapter

# Each is in the intent, which goes over every link at each change.
MOST_ADAPTERS = 256
LONGEST_NAME = 256


@dataclass(frozen=True, slots=True)
class LoadOutcome:
    result: str  # loaded, rejected, not_found, failed, cancelled or timed_out
    message: str = ""


# Calls


def begin_load(fleet: Snapshot, load: AdapterLoad, timeout: int, may_replace: bool) -> Intent:
    """It takes the place of an open load of the same name."""
    intent = fleet.intent
    if not fleet.reports or not intent.model:
        raise Unavailable("the fleet has no workers", "no_workers")
    if cause := why_no_adapters(fleet.reports.values()):
        raise Impossible(cause, "adapters_not_enabled")
    _check_name(intent, load.name)
    live = intent.adapter_named(load.name)
    if live and not may_replace and not why_lost(live, fleet.reports.values()):
        message = f"the adapter {load.name!r} is already loaded; to replace it, set load_inplace"
        raise Impossible(message, "adapter_exists")
    begun = replace(load, id=fleet.next_epoch, deadline=fleet.now + timeout)
    others = [each for each in intent.adapter_loads if each.name != load.name]
    return _changed(fleet, adapter_loads=(*others, begun))


def unload(fleet: Snapshot, name: str) -> Intent:
    """One step of it. An open load of the name ends first, since it would bring the name back."""
    intent = fleet.intent
    others = tuple(load for load in intent.adapter_loads if load.name != name)
    if others != intent.adapter_loads:
        return _changed(fleet, adapter_loads=others)
    if not intent.adapter_named(name):
        raise UnknownAdapter(f"no adapter is named {name!r}", "adapter_not_found")
    return _without_adapters(fleet, [name], overridden_modules=_overriding(intent, name))


def why_bad_name(name: str) -> str | None:
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable() or name != name.strip():
        return f"a name has 1 to {LONGEST_NAME} printable characters, with no space at either end"
    return None


def why_no_adapters(reports: Collection[Report]) -> str | None:
    unable = sorted(report.id for report in reports if not report.adapters)
    if not unable:
        return None
    return (
        f"worker {unable[0]} takes no adapters: every worker must be started with --enable-lora, "
        "which needs this release and an engine other than vllm"
    )


def _check_name(intent: Intent, name: str) -> None:
    if cause := why_bad_name(name):
        raise Impossible(cause, "bad_adapter_name")
    if intent.model and name == intent.model.name:
        raise Impossible(f"{name!r} is the base model's name", "bad_adapter_name")
    names = {each.name for each in intent.adapters} | {each.name for each in intent.adapter_loads}
    if name not in names and len(names) >= MOST_ADAPTERS:
        message = f"the fleet has {MOST_ADAPTERS} adapters, which is the limit; unload one first"
        raise Impossible(message, "too_many_adapters")


# The end of a load


def end_load(fleet: Snapshot) -> Intent | None:
    """The commit or the failure of one load, if any is due."""
    intent = fleet.intent
    for load in intent.adapter_loads:
        if outcome := outcome_of(fleet, load):
            others = tuple(each for each in intent.adapter_loads if each is not load)
            if outcome.result != "loaded":
                return _changed(fleet, adapter_loads=others)
            overridden = _overriding(intent, load.name)
            adapter = _prepared_adapter(fleet, load)
            return _with_adapter(
                fleet, adapter, adapter_loads=others, overridden_modules=overridden
            )
    return None


def outcome_of(fleet: Snapshot, load: AdapterLoad) -> LoadOutcome | None:
    """None while it must go on."""
    if not fleet.reports:
        return LoadOutcome("failed", "every worker has left")
    if cause := why_no_adapters(fleet.reports.values()):
        return LoadOutcome("rejected", cause)
    attempts = _attempts(fleet, load)
    for id, attempt in attempts.items():
        if attempt.error:
            return LoadOutcome(attempt.result, f"worker {id}: {attempt.error}")
    fingerprints = {id: attempt.fingerprint for id, attempt in attempts.items()}
    if len(set(fingerprints.values())) > 1:
        message = f"the workers read different adapters from the same source: {fingerprints}"
        return LoadOutcome("rejected", message)
    waiting = fleet.reports.keys() - attempts.keys()
    if not waiting:
        return LoadOutcome("loaded")
    if fleet.now > load.deadline:
        return LoadOutcome("timed_out", f"worker {min(waiting)} took longer than --update-timeout")
    return None


def _attempts(fleet: Snapshot, load: AdapterLoad) -> dict[str, AdapterAttempt]:
    """By worker, of those that have finished."""
    by_worker = {id: report.attempt_at(load.id) for id, report in sorted(fleet.reports.items())}
    return {id: attempt for id, attempt in by_worker.items() if attempt}


def _prepared_adapter(fleet: Snapshot, load: AdapterLoad) -> AdapterId:
    prepared = next(iter(_attempts(fleet, load).values()))
    assert prepared.fingerprint
    version = load.version or default_version(load.name, prepared.fingerprint)
    return AdapterId(
        load.name, load.id, version, prepared.fingerprint, load.source, prepared.revision
    )


def default_version(name: str, fingerprint: str) -> str:
    """Short enough for a request to demand it."""
    ending = f"@{fingerprint[:8]}"
    return name[: LONGEST_NAME - len(ending)] + ending


# A starting worker's --lora-modules. They count unless a call has said otherwise.


def add_module(fleet: Snapshot, module: AdapterId) -> Intent:
    """It is committed at once, and any other member gets it as a late worker does.

    A load would be refused for as long as a rolling update has workers without --enable-lora.
    """
    intent = fleet.intent
    live = intent.adapter_named(module.name)
    if is_overridden(intent, module.name) or (live and live.fingerprint == module.fingerprint):
        return intent
    _check_name(intent, module.name)
    # A load that began earlier would commit a lower generation over this one.
    if any(load.name == module.name for load in intent.adapter_loads):
        raise Unavailable(f"a load of {module.name!r} is under way")
    return _with_adapter(fleet, replace(module, generation=fleet.next_epoch))


def drop_unlisted_modules(fleet: Snapshot) -> Intent:
    """Those that no member has in its flag, or holds."""
    reports = [report.adapters for report in fleet.reports.values() if report.adapters]
    listed = {name for report in reports for name in report.modules}
    held = {generation for report in reports for generation in report.live}
    modules = [adapter for adapter in fleet.intent.adapters if adapter.is_module]
    names = [
        each.name for each in modules if each.name not in listed and each.generation not in held
    ]
    return _without_adapters(fleet, names) if names else fleet.intent


def is_overridden(intent: Intent, module: str) -> bool:
    live = intent.adapter_named(module)
    return module in intent.overridden_modules or bool(live and not live.is_module)


def _overriding(intent: Intent, name: str) -> tuple[str, ...]:
    """The overridden modules, once a call has replaced or unloaded `name`."""
    live = intent.adapter_named(name)
    is_module = live is not None and live.is_module
    return (*intent.overridden_modules, name) if is_module else intent.overridden_modules


# Who holds an adapter


def why_lost(adapter: AdapterId, reports: Collection[Report]) -> str | None:
    """None while a member holds it or may yet get it, or if there are no members to ask."""
    causes = []
    for report in reports:
        if report.adapters:
            attempt = report.attempt_at(adapter.generation)
            if not attempt or not attempt.error:
                return None
            causes.append(attempt.error)
    if not reports:
        return None
    cause = causes[0] if causes else "none was started with --enable-lora"
    return f"no worker holds the adapter {adapter.name!r} ({cause}); load it again, or unload it"


def lacks_adapters(report: Report, fleet: Snapshot) -> bool:
    """Whether a worker is still getting its first ones, or has failed to get another member's."""
    if not report.adapters:
        return False
    failed = {attempt.generation for attempt in report.adapters.attempts if attempt.error}
    missing = [adapter for adapter in fleet.intent.adapters if adapter.generation in failed]
    others_hold = any(other.holds(each) for other in fleet.reports.values() for each in missing)
    return report.adapters.is_starting or others_hold


# Recording


def _without_adapters(fleet: Snapshot, names: list[str], **fields: Any) -> Intent:
    others = tuple(each for each in fleet.intent.adapters if each.name not in names)
    unloaded = (*fleet.intent.unloaded_adapters, *names)[-MOST_ADAPTERS:]
    return _changed(fleet, adapters=others, unloaded_adapters=unloaded, **fields)


def _with_adapter(fleet: Snapshot, adapter: AdapterId, **fields: Any) -> Intent:
    others = [each for each in fleet.intent.adapters if each.name != adapter.name]
    unloaded = tuple(name for name in fleet.intent.unloaded_adapters if name != adapter.name)
    changed = _changed(fleet, adapters=(*others, adapter), unloaded_adapters=unloaded, **fields)
    if fleet.intent.adapter_named(adapter.name):
        return replace(changed, awaited_epoch=changed.epoch)
    return changed


def _changed(fleet: Snapshot, **fields: Any) -> Intent:
    """A change that leaves readiness as it is."""
    awaited = fleet.intent.epoch_for_readiness
    return fleet.changed(adapters_epoch=fleet.next_epoch, awaited_epoch=awaited, **fields)
