"""The commands that load and unload an adapter."""

from dataclasses import dataclass

from gateway.cli.calls import CallFailed, WaitingSettings, as_workers_see, post_when_possible
from tidegate.runtime.settings import setting, switch

_AFTER_CTRL_C = "it goes on without this command; `tidegate status` shows the adapters"


@dataclass(frozen=True, kw_only=True)
class LoadSettings(WaitingSettings):
    version: str | None = setting(None, "label for the adapter (default: one from its tensors)")


@dataclass(frozen=True, kw_only=True)
class UnloadSettings(WaitingSettings):
    if_loaded: bool = setting(False, "succeed even if the fleet has no such adapter", switch)


def load(name: str, source: str, settings: LoadSettings) -> None:
    body = {
        "lora_name": name,
        "lora_path": as_workers_see(source),
        "weight_version": settings.version,
    }
    reply = post_when_possible(settings, "/load_lora_adapter", body, _AFTER_CTRL_C)
    print(f"loaded {name} as {reply['weight_version']}")


def unload(name: str, settings: UnloadSettings) -> None:
    try:
        post_when_possible(settings, "/unload_lora_adapter", {"lora_name": name}, _AFTER_CTRL_C)
    except CallFailed as error:
        if not settings.if_loaded or error.code != "adapter_not_found":
            raise
        print(f"{name} was not loaded")
    else:
        print(f"unloaded {name}")
