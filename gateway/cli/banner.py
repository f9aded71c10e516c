"""What `tidegate serve` prints once its fleets are up."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from gateway.callers import Keys
from gateway.cli.display import printable
from readiness.changes import Snapshot
from readiness.changes.adapters import why_lost
from readiness.records import Intent
from readiness.rules import WAYS_OUT_OF_STALE, can_decode
from tidegate.protocol.model import ModelCard

_QUESTION = "Why are there tides?"
_ANSWERS = ["The Moon pulls on the oceans.", "Bread needs flour."]


@dataclass(frozen=True, slots=True)
class Served:
    card: ModelCard
    fleet: str
    snapshot: Snapshot
    restored_from: Path | None


def banner(url: str, models: list[Served], keys: Keys) -> str:
    is_alone = len(models) == 1
    what = models[0].card.name if is_alone else f"{len(models)} models"
    lines = [f"Serving {what} at {url}/v1"]
    if keys.open_to_the_network:
        may = "use the model" if keys.has_admin else "use the model and control the fleet"
        if not is_alone:
            may = "use them" if keys.has_admin else "use them and control their fleets"
        lines.append(f"Anyone who can reach this port may {may}.")

    for model in models:
        path, body = _example(model.card)
        if not is_alone:
            lines += ["", f"{model.card.name} is the fleet at {url}/fleets/{model.fleet}"]
            body = {"model": model.card.name} | body
        if folder := model.restored_from:
            lines.append(f"This goes on from the state in {folder}; --fresh starts from MODEL.")
        lines += _notes(model.snapshot, "" if is_alone else f" --fleet {model.fleet}")
        if is_alone:
            lines.append("")
        lines.append(f"  {_curl(url + path, body, has_key=keys.guards_inference)}")
    shown = "\n".join(map(printable, lines))
    return f"\n{shown}\n"


def _notes(fleet: Snapshot, flag: str) -> list[str]:
    """Whatever sets the fleet apart from a new one. `flag` has a command choose it."""
    intent = fleet.intent
    weights = intent.weights
    notes = []
    if weights.generation or weights.sources or weights.version != Intent().weights.version:
        source = ", ".join(weights.sources_or_boot) or "a push"
        notes.append(f"Its weights are {weights.version}, from {source}.")
    if intent.previous_weights and intent.previous_weights.sources_or_boot:
        notes.append(f"`tidegate rollback{flag}` returns to {intent.previous_weights.version}.")
    for adapter in intent.adapters:
        lost = why_lost(adapter, fleet.reports.values())
        notes.append(lost or f"It has the adapter {adapter.name}, as {adapter.version}.")
    if intent.sleep:
        notes.append("It is NOT READY: it sleeps until POST /wake_up.")
    elif intent.pause:
        notes.append(f"It is NOT READY: it is paused until `tidegate resume{flag}`.")
    # A worker that only waits for its first link counts as stale too.
    reports = fleet.reports.values()
    causes = {report.error for report in reports if report.error}
    if causes and not any(can_decode(report) or report.unreachable for report in reports):
        notes.append(f"It is NOT READY (stale_weights): {min(causes)}.")
        notes.append(WAYS_OUT_OF_STALE)
    return notes


def _example(card: ModelCard) -> tuple[str, dict[str, Any]]:
    """The path and the body of a call that suits the model."""
    if not card.pooling:
        messages = [{"role": "user", "content": _QUESTION}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 64, "stream": True}
    if card.pooling.task == "embed":
        return "/v1/embeddings", {"input": _QUESTION}
    if card.pooling.dimensions == 1:
        return "/v1/rerank", {"query": _QUESTION, "documents": _ANSWERS}
    return "/classify", {"input": _ANSWERS[0]}


def _curl(url: str, body: dict[str, Any], *, has_key: bool) -> str:
    curl = f"curl -N {url} -H 'Content-Type: application/json'"
    if has_key:
        curl += ' -H "Authorization: Bearer $TIDEGATE_API_KEY"'
    return f"{curl} -d {shlex.quote(orjson.dumps(body).decode())}"
