"""Loading an adapter, in no dialect: record the load, and wait until every member serves it."""

from functools import partial

from gateway.api.control import conditions
from gateway.api.control.service import ControlService
from readiness.changes import adapters
from readiness.records import AdapterId, AdapterLoad, PastUpdate
from readiness.refusals import Conflict, Incomplete, NotCommitted


async def see_through(control: ControlService, load: AdapterLoad, may_replace: bool) -> AdapterId:
    """Raises one of `readiness.refusals`."""
    timeout = control.update_timeout_ms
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
    past = next((each for each in entries if each.result != "cancelled"), None)
    if not past:
        raise Conflict(f"a later load of {load.name!r} took this one's place", "superseded")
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
