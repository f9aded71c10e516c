"""A synchronous trainer's requests. Each reply is whole, and sampled by the run's last push."""

import time
from concurrent.futures import wait
from typing import Any

from tidegate.runtime.threads import start_thread
from tidegate.trainer.control import FleetError
from tidegate.trainer.trl_plugin.run import Run
from tidegate.trainer.trl_plugin.watch import POLL_SECONDS

Json = dict[str, Any]

# A request that is still open after this long may be held up by a pause or a lost worker.
_LOOK_SECONDS = 2


def asks_for_samples(path: str) -> bool:
    return path.endswith(("/completions", "/generate"))


def asking_for_spans(path: str, body: Json) -> Json:
    """The generate route always gives them, and takes no sampling defaults from the model."""
    if not path.startswith("/v1/"):
        return body
    return body | {"return_weight_versions": True, "min_p": body.get("min_p") or 0.0}


def versions_in(reply: Json) -> set[str]:
    return {span["version"] for choice in reply["choices"] for span in choice["weight_versions"]}


def bases_in(reply: Json) -> set[str | None]:
    """The labels of the weights beneath an adapter. None stands for a span with no adapter."""
    spans = [span for choice in reply["choices"] for span in choice["weight_versions"]]
    return {span.get("base_version") for span in spans}


def was_cut(reply: Json) -> bool:
    """By a pause or an abort. TRL doesn't look, and would train on it as a whole sample."""
    return any(choice["finish_reason"] == "abort" for choice in reply["choices"])


def sample(run: Run, path: str, body: Json) -> Json:
    """Asks again until the reply is good, or the run's watch raises."""
    body = asking_for_spans(path, body) | {"weight_version": run.watch.version}
    if run.watch.adapter:
        body["model"] = run.watch.adapter
    failing_since = None
    while True:
        try:
            reply = _post_while_watching(run, path, body)
        except _AskAgain as failure:
            now = time.monotonic()
            time.sleep(POLL_SECONDS)
            # The watch has its own limit for a fleet that is out of use.
            failing_since = (failing_since or now) if run.watch.can_sample() else None
            if failing_since and now - failing_since > run.timeout:
                raise FleetError(f"{path} failed for {run.timeout:g} s: {failure}") from None
        else:
            run.watch.has_sampled = True
            return reply


class _AskAgain(Exception):
    pass


def _post_while_watching(run: Run, path: str, body: Json) -> Json:
    # Python waits for TRL's threads at exit, so they must not be the ones that a pause holds up.
    call = start_thread(lambda: run.control.post(path, body))
    while not wait([call], _LOOK_SECONDS).done:
        run.watch.can_sample()
    try:
        reply = call.result()
    except FleetError as error:
        lacks_adapter = run.watch.adapter and error.status == 404
        if lacks_adapter or error.status in (None, 409, 429, 502, 503, 504):
            raise _AskAgain(error) from None
        raise
    if was_cut(reply):
        raise _AskAgain("a rollout was aborted")
    # A gateway of the last release ignores `weight_version`.
    if others := versions_in(reply) - {body["weight_version"]}:
        raise _AskAgain(f"a rollout was sampled by {min(others)!r}")
    if bases_in(reply) - {run.watch.base_version}:
        raise _AskAgain("a rollout was sampled on another base model")
    return reply
