"""Whose key a request shows: those of the flags, and of a file that may change at any time."""

import asyncio
import hashlib
import logging
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from gateway.settings import GatewaySettings
from gateway.valid_request import ValidRequest, salted
from tidegate.protocol.commands import SOLE_CALLER, Caller
from tidegate.runtime.keys import Headers, is_loopback, shown_keys
from tidegate.runtime.lifetime import Fatal

log = logging.getLogger("tidegate.keys")

_POLL_SECONDS = 1
_ADMIN = Caller("admin", may_jump=True)

Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=64)]
ModelName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _CallerEntry(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    keys: list[Key]
    weight: Annotated[float, Field(ge=0.001, le=1e6)] = 1.0
    max_waiting: Annotated[int, Field(ge=0, le=2**31)] | None = None
    max_running: Annotated[int, Field(ge=1, le=2**31)] | None = None
    models: list[ModelName] | None = None
    priority: bool = False
    cache: Name | None = None


class _KeysFile(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    admin_keys: list[Key] = []
    # A file that is being written over is empty for a moment.
    callers: Annotated[dict[Name, _CallerEntry], Field(min_length=1)]


@dataclass(frozen=True, slots=True)
class Access:
    """What a key gives."""

    caller: Caller = SOLE_CALLER
    cache: str = ""  # callers with the same one share cached prefixes
    is_admin: bool = False
    owner: str = ""  # of what it stores; the same on every gateway, whatever other keys each has
    models: tuple[str, ...] | None = None  # the names and patterns that it is limited to

    def apply_to(self, request: ValidRequest) -> ValidRequest:
        if self.caller is SOLE_CALLER:
            return request
        return request._replace(
            caller=self.caller,
            cache_salt=self.cache + request.cache_salt,
            prefixes=salted(request.prefixes, self.cache),
        )


class KeysError(Exception):
    """Its message quotes no key."""


class Keys:
    def __init__(self, settings: GatewaySettings) -> None:
        """Raises Fatal if the file is broken, or if the gateway would be open by accident."""
        self._settings = settings
        self._path = Path(settings.keys_file) if settings.keys_file else None
        self.guards_inference = bool(settings.api_key or self._path)
        self.open_to_the_network = not (self.guards_inference or is_loopback(settings.host))
        if self.open_to_the_network and not settings.insecure:
            raise Fatal(
                f"on {settings.host}, anyone who reaches this machine could use the model: "
                "give --api-key (TIDEGATE_API_KEY) or --keys-file, or allow that with --insecure"
            )
        self._last_seen = ""  # the file's text, or why it couldn't be read
        self.file_error: str | None = None  # why the keys in force are not the file's
        try:
            self._take(self._read())
        except KeysError as error:
            raise Fatal(f"--keys-file {self._path}: {error}") from None

    def access_of(self, headers: Headers) -> Access | None:
        """None if the request shows no key of ours."""
        found = None
        for key in shown_keys(headers) if self._by_digest else ():
            # A lookup by digest takes no longer for a guess that is nearly right.
            access = self._by_digest.get(hashlib.sha256(key).digest())
            if access and (not found or access.is_admin):
                found = access
        return found

    def opens_control(self, access: Access) -> bool:
        return access.is_admin or not (self.has_admin or self.guards_inference)

    async def follow_file(self) -> None:
        """A mounted Secret changes by a swap of links, so the file is simply read again."""
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            text = None
            try:
                text = await asyncio.to_thread(self._read)
                if text != self._last_seen:
                    self._take(text)
                    log.info("read the keys file again")
                    self.file_error = None
            except KeysError as error:
                self.file_error = str(error)
                seen = str(error) if text is None else text
                if seen != self._last_seen:
                    self._last_seen = seen
                    fields = {"path": str(self._path), "cause": str(error)}
                    log.error("keeping the last good keys", extra={"fields": fields})

    def _read(self) -> str:
        try:
            return self._path.read_text("utf-8-sig") if self._path else ""
        except OSError as error:
            raise KeysError(f"can't read it: {error.strerror}") from None
        except UnicodeError:
            raise KeysError("it is not in UTF-8") from None

    def _take(self, text: str) -> None:
        self._by_digest = _access_by_digest(self._settings, _parse(text) if self._path else None)
        self.has_admin = any(access.is_admin for access in self._by_digest.values())
        self._last_seen = text


def _parse(text: str) -> _KeysFile:
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        _, found, place = str(error).rpartition(" (at ")
        where = f", at {place.removesuffix(')')}" if found else ""
        raise KeysError(f"it is not valid TOML{where}") from None
    # Errors name their callers, so a name that may be a key in the wrong place is caught first.
    callers = content.get("callers")
    for number, entry in enumerate(callers.values() if isinstance(callers, dict) else (), start=1):
        if not isinstance(entry, dict) or "keys" not in entry:
            raise KeysError(f'caller number {number} needs [callers.NAME] and keys = ["..."]')
    try:
        return _KeysFile.model_validate(content)
    except ValidationError as error:
        flaw = error.errors()[0]
        if flaw["type"] != "extra_forbidden":
            raise KeysError(f"{'.'.join(map(str, flaw['loc']))}: {flaw['msg']}") from None
        # An unknown name may be a key in the wrong place.
        *place_of_it, _ = flaw["loc"]
        known = (_CallerEntry if place_of_it else _KeysFile).model_fields
        where = ".".join(map(str, place_of_it)) or "the top level"
        raise KeysError(f"{where} has a setting other than {', '.join(known)}") from None


def _access_by_digest(settings: GatewaySettings, file: _KeysFile | None) -> dict[bytes, Access]:
    api_keys = list(dict.fromkeys(settings.api_key))
    if not file and len(api_keys) <= 1:
        table = {key: Access(owner=_identity("key", key)) for key in api_keys}
        admin = Access(is_admin=True, owner=_identity("name", _ADMIN.name))
        table |= dict.fromkeys(settings.admin_key, admin)
    else:
        table = _access_of_several_callers(api_keys, settings.admin_key, file)
    return {hashlib.sha256(key.encode()).digest(): access for key, access in table.items()}


def _access_of_several_callers(
    api_keys: list[str], admin_keys: tuple[str, ...], file: _KeysFile | None
) -> dict[str, Access]:
    # The order of the flags may change, so the cache goes by the key itself.
    numbered = {
        key: Access(Caller(f"key-{number}"), _identity("key", key), owner=_identity("key", key))
        for number, key in enumerate(api_keys, start=1)
    }
    taken = {_ADMIN.name, SOLE_CALLER.name, *(each.caller.name for each in numbered.values())}
    named = _access_of_named_callers(file, taken) if file else {}
    # The file may give a name and settings to any key, even to a flag's or an admin's.
    table = numbered | named
    admins = _identity("name", _ADMIN.name)
    admin = Access(_ADMIN, admins, owner=admins)
    for key in (*admin_keys, *(file.admin_keys if file else ())):
        table[key] = replace(named.get(key, admin), is_admin=True)
    return table


def _access_of_named_callers(file: _KeysFile, taken_names: set[str]) -> dict[str, Access]:
    table: dict[str, Access] = {}
    for name, entry in file.callers.items():
        if name in taken_names:
            raise KeysError(f"no caller may be named {name!r}")
        caller = Caller(name, entry.weight, entry.max_waiting, entry.priority, entry.max_running)
        cache = _identity("name", entry.cache or name)
        models = None if entry.models is None else tuple(entry.models)
        access = Access(caller, cache, owner=_identity("name", name), models=models)
        for key in entry.keys:
            other = table.setdefault(key, access)
            if other is not access:
                raise KeysError(f"callers {other.caller.name!r} and {name!r} share a key")
    return table


def _identity(kind: str, name: str) -> str:
    """Of one length, so that no `cache_salt` after it can make it another's."""
    return hashlib.sha256(f"{kind} {name}".encode()).hexdigest()[:32]
