"""Loading and unloading an adapter, in no dialect: record that, and wait for every member.

Calls raise one of `readiness.refusals`.
"""

from functools import partial

from gateway.api.control import conditions
from gateway.api.control.service import ControlService
from readiness.changes import adapters
from readiness.records import AdapterId, AdapterLoad, PastUpdate
from readiness.refusals import Conflict, Incomplete, NotCommitted, Unavailable


async def unload(control: ControlService, name: str, sender: str) -> None:
    async with control.recording_adapters:
        recorded = await control.view.record(adapters.unload, name, sender=sender)
        while recorded.adapter_named(name):  # that step has only ended an open load
            recorded = await control.view.record(adapters.unload, name, sender=sender)
    await control.until(partial(conditions.is_applied, recorded))
    control.view.check_kept()


async def load(control: ControlService, asked: AdapterLoad, may_replace: bool) -> AdapterId:
    async with control.adapter_loads:
        return await _see_through(control, asked, may_replace)


async def _see_through(control: ControlService, load: AdapterLoad, may_replace: bool) -> AdapterId:
    timeout = control.update_timeout_ms
    async with control.recording_adapters:
        recorded = await control.view.record(adapters.begin_load, load, timeout, may_replace)
    load = recorded.adapter_loads[-1]
    ended = (await control.until(partial(conditions.load_has_ended, load))).intent
    adapter = ended.adapter_named(load.name)
    if not adapter or adapter.generation != load.id:
        adapter = _loaded_according_to(await control.history(), load)

    fleet = await control.until(partial(conditions.is_applied, ended))
    is_held = any(report.holds(adapter) for report in fleet.reports.values())
    if adapter in fleet.intent.adapters and not is_held:
        message = "the adapter is committed, but the workers that prepared it have left"
        raise Incomplete(message, "adapter_lost")
    control.view.check_kept()
    return adapter


def _loaded_according_to(history: list[PastUpdate], load: AdapterLoad) -> AdapterId:
    """For a load that has failed, or has been repeated, replaced or unloaded already."""
    entries = [past for past in reversed(history) if _stands_for(past, load)]
    if not entries:
        message = f"the load of {load.name!r} has ended, and the history no longer says how"
        raise Unavailable(f"{message}; repeat it")
    past = next((each for each in entries if each.result != "cancelled"), None)
    if not past:
        raise Conflict(f"a later call for {load.name!r} took this one's place", "superseded")
    if past.result != "loaded":
        message = f"the adapter was not loaded, and nothing has changed: {past.message}"
        raise NotCommitted(message, past.result)
    assert past.version and past.fingerprint
    return AdapterId(
        load.name, past.began_at, past.version, past.fingerprint, load.source, past.revision
    )


def _stands_for(past: PastUpdate, load: AdapterLoad) -> bool:
    if past.adapter != load.name or past.result == "unloaded" or past.began_at < load.id:
        return False
    is_repeat = past.sources == (load.source,) and load.version in (None, past.version)
    return past.began_at == load.id or is_repeat
