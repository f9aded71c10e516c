"""The models that `tidegate serve` is given: their names, their fleets' names and their flags."""

import argparse
import dataclasses
import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gateway.settings import MAY_DIFFER_BY_FLEET, OF_ONE_MODEL, GatewaySettings
from tidegate.runtime.lifetime import Fatal
from tidegate.runtime.settings import (
    ProcessSettings,
    count,
    fleet_name,
    number,
    read_settings,
    setting,
    switch,
)
from tidegate.runtime.worker_settings import WorkerSettings

_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][A-Za-z0-9._-]*)=(?P<source>.+)")


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    workers: int = setting(1, "workers to start for each model", count)
    prefill_workers: int = setting(0, "more workers that only compute prompts", number(int, 0))
    fleet: str | None = setting(
        None,
        "name of the model's fleet, in Redis and in /fleets/NAME; "
        "several models take the ends of their own names (default: default)",
        fleet_name,
    )
    state_dir: str | None = setting(
        None,
        "folder that keeps the fleet's pause, history and choice of weights over a restart "
        "(default: one for each model and port, under XDG_STATE_HOME)",
    )
    fresh: bool = setting(False, "forget that state, and start from MODEL", switch)
    per_fleet: str | None = setting(
        None, None
    )  # hides the gateway's flag, since --for does its job


def _field_names(settings_class: type) -> set[str]:
    return {field.name for field in dataclasses.fields(settings_class)}


_OF_THE_MACHINE = _field_names(ProcessSettings) | {"port", "advertise"}
_MAY_DIFFER_BY_MODEL = {
    *(_field_names(WorkerSettings) - _OF_THE_MACHINE),
    *_field_names(ServeSettings),
    *MAY_DIFFER_BY_FLEET,
}
# With several models, these could be right for one at most.
_OF_ONE_MODEL = (*OF_ONE_MODEL, "fleet", "revision", "lora_modules", "upstream", "spool_dir")
_FOR_GENERATING = {"max_model_len", "prefill_workers", "enable_return_routed_experts"}


@dataclass(frozen=True, slots=True)
class Model:
    """Its settings are those that it would have if it were served alone."""

    source: str  # a hub id or a folder
    settings: ServeSettings
    gateway: GatewaySettings
    worker: WorkerSettings
    own_flags: frozenset[str] = frozenset()  # the settings that --for gave it

    @property
    def name(self) -> str:
        """What requests give as `model`."""
        return self.worker.served_model_name or self.source

    @property
    def fleet(self) -> str:
        return self.worker.fleet

    @property
    def roles(self) -> list[str]:
        """Of each of its workers."""
        main_role = "decode" if self.settings.prefill_workers else self.worker.role
        return [main_role] * self.settings.workers + ["prefill"] * self.settings.prefill_workers

    def in_fleet(self, fleet: str) -> "Model":
        gateway, worker = replace(self.gateway, fleet=fleet), replace(self.worker, fleet=fleet)
        return replace(self, gateway=gateway, worker=worker)

    def as_encoder(self) -> "Model":
        """For one that doesn't generate: less the shared flags that are meant for those that do."""

        def defaults(settings_class: type) -> dict[str, Any]:
            names = (_field_names(settings_class) & _FOR_GENERATING) - self.own_flags
            return {name: getattr(settings_class, name) for name in names}

        settings = replace(self.settings, **defaults(ServeSettings))
        worker = replace(self.worker, **defaults(WorkerSettings))
        return replace(self, settings=settings, worker=worker)


def split_at_for(words: list[str]) -> list[list[str]]:
    """The words before the first --for, and then those that follow each."""
    sections: list[list[str]] = [[]]
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--for":
            sections.append([value] if equals else [])
        else:
            sections[-1].append(word)
    return sections


def read_models(
    parser: argparse.ArgumentParser,
    shared: argparse.Namespace,
    words: list[str],
    sections: list[list[str]],
) -> tuple[list[Model], Model]:
    """The models, and a nameless one with the settings that they share.

    `words` are the MODELs, and `shared` the flags for them all. Each section followed a --for.
    """
    if read_settings(ServeSettings, parser, shared).per_fleet:
        raise Fatal("--per-fleet is for `tidegate gateway`; here, put the flag after --for MODEL")
    for_all = _read_model("", parser, shared)
    if len(words) > 1:
        _check_shared_flags(for_all, words[0])

    names, sources = zip(*map(_name_and_source, words), strict=True)
    own_flags = [{"fleet": name, "served_model_name": name} if name else {} for name in names]
    for section in sections:
        target, given = _read_section(parser, section)
        own_flags[_index_of(target, words)].update(given)

    models = []
    for source, own in zip(sources, own_flags, strict=True):
        model = _read_model(source, parser, argparse.Namespace(**vars(shared) | own))
        models.append(replace(model, own_flags=frozenset(own)))
    if len(models) > 1:
        models = _in_fleets_of_their_own(models)
        _check_names_differ(models)
    return models, for_all


def _read_model(source: str, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> Model:
    return Model(
        source,
        read_settings(ServeSettings, parser, flags),
        read_settings(GatewaySettings, parser, flags),
        read_settings(WorkerSettings, parser, flags),
    )


def _name_and_source(word: str) -> tuple[str | None, str]:
    """A folder's own name may hold an equals sign, as in lr=3e-4."""
    named = _NAMED.fullmatch(word)
    return (named["name"], named["source"]) if named and not os.path.isdir(word) else (None, word)


def _check_shared_flags(shared: Model, example: str) -> None:
    values = vars(shared.worker) | vars(shared.gateway) | vars(shared.settings)
    for name in _OF_ONE_MODEL:
        if values[name] not in (None, (), "auto", "none"):
            flag = _flag(name)
            raise Fatal(
                f"{flag} is about one model, and there are several; "
                f"say which, as in --for {example} {flag} VALUE"
            )


def _read_section(
    parser: argparse.ArgumentParser, section: list[str]
) -> tuple[str, dict[str, Any]]:
    """The model that it names, and the flags that it gives."""
    if not section or section[0].startswith("-"):
        raise Fatal("--for needs a MODEL, and then that model's flags")
    flags = vars(parser.parse_args(section[1:]))
    stray = flags.pop("models")
    if stray is not parser.get_default("models"):
        raise Fatal(f"{stray[0]!r} follows --for {section[0]}; list every MODEL before any --for")
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given:
        if name not in _MAY_DIFFER_BY_MODEL:
            raise Fatal(f"{_flag(name)} is for the whole server; put it before the first --for")
    return section[0], given


def _index_of(target: str, words: list[str]) -> int:
    """A model may be named as it was listed, by its NAME, or by the end of its id or path."""
    listed = [(word, *_name_and_source(word)) for word in words]
    exact = [index for index, spellings in enumerate(listed) if target in spellings]
    ending = list(Path(target).parts)
    by_end = [
        index
        for index, (_, _, source) in enumerate(listed)
        if _parts(source)[-len(ending) :] == ending or _parts(source) == _parts(target)
    ]
    found = exact or by_end
    if not found:
        raise Fatal(f"--for {target}: the models are {', '.join(words)}")
    if len(found) > 1:
        both = " and ".join(words[index] for index in found)
        raise Fatal(f"--for {target} fits {both}; give it in full, or list each as NAME=MODEL")
    return found[0]


def _in_fleets_of_their_own(models: list[Model]) -> list[Model]:
    """Each takes the shortest name that no other could have, so their order doesn't matter."""
    choices = [_possible_fleets(model) for model in models]
    named = []
    for index, model in enumerate(models):
        taken = {name for others in choices[:index] + choices[index + 1 :] for name in others}
        free = [name for name in choices[index] if name not in taken]
        named.append(model.in_fleet(free[0] if free else choices[index][-1]))
    return named


def _possible_fleets(model: Model) -> list[str]:
    """Such as Qwen3-8B, then Qwen-Qwen3-8B."""
    if model.settings.fleet:
        return [model.settings.fleet]
    parts = _parts(model.source)
    digest = hashlib.sha256(os.fsencode("/".join(parts))).hexdigest()[:8]
    plain = [re.sub(r"[^A-Za-z0-9._-]", "_", part) for part in parts]
    return [plain[-1], "-".join(plain[-2:]), "-".join(plain[-3:]), f"{plain[-1]}-{digest}"]


def _parts(source: str) -> list[str]:
    folder = os.path.expanduser(source)
    return (os.path.abspath(folder) if os.path.isdir(folder) else source).split("/")


def _check_names_differ(models: list[Model]) -> None:
    owners: dict[str, Model] = {}
    for model in models:
        adapters = [module.name for module in model.worker.lora_modules]
        names = {model.name, *(model.gateway.served_model_name or ()), *adapters}
        claims = [f"answer to {name!r}" for name in sorted(names)]
        for claim in [*claims, f"be the fleet {model.fleet!r}"]:
            other = owners.setdefault(claim, model)
            if other is not model:
                raise Fatal(
                    f"{other.source} and {model.source} would both {claim}; "
                    "give each a name of its own, as in NAME=MODEL"
                )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
