"""Judges each exchange: how it ended, and every token and label of its choices."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from loadtest.chaos.history import Breach, Exchange, History, Json, Output, WeightVersion
from loadtest.harness.checkpoints import byte_tokenizer
from loadtest.harness.simulation import expected_tokens

_TOKENIZER = byte_tokenizer()


def check_streams(history: History, moves: Mapping[str, int]) -> Iterator[Breach]:
    """`moves` says how often each request changed workers, by its id."""
    for exchange in history.exchanges:
        if exchange.ending is None:
            continue  # the run itself was broken off
        where = f"{exchange.id} on {exchange.gateway}, {exchange.period}"
        for breach in _check_exchange(history, exchange, moves.get(exchange.id, 0)):
            yield Breach(breach.promise, f"{where}: {breach.detail}")


def _check_exchange(history: History, exchange: Exchange, moves: int) -> Iterator[Breach]:
    yield from _check_ending(history, exchange)
    if exchange.ending == "complete":
        yield from _check_usage(exchange, moves)
    for output in exchange.outputs:
        yield from _check_one_result(exchange, output)
        if output.finishes:
            yield from _check_result(history, exchange, output)
    for index in range(len(exchange.outputs)):
        yield from _check_tokens(history, exchange, index)


# How it ended


def _check_ending(history: History, exchange: Exchange) -> Iterator[Breach]:
    ending = exchange.ending
    kills = history.fault_periods("kill-gateway", exchange.gateway)
    gateway_was_killed = any(kill.overlaps(exchange.period) for kill in kills)
    if ending == "quiet":
        yield Breach("no quiet end", "the stream ended cleanly without [DONE]")
    elif ending == "stuck" and exchange.must_abort:
        yield Breach("invariant 5", "it went on after an abort that named it had returned")
    elif ending in ("error", "stuck") or (ending == "cut" and not gateway_was_killed):
        yield Breach("no lost stream", f"{ending}, status {exchange.status}: {exchange.detail}")


def _check_usage(exchange: Exchange, moves: int) -> Iterator[Breach]:
    usage = exchange.usage
    received = sum(len(output.tokens) for output in exchange.outputs)
    if not usage or usage["completion_tokens"] != received:
        yield Breach("right tokens", f"{received} tokens came, and usage is {usage}")
        return
    # A request that changed workers may have come back to blocks that it had computed itself, so
    # its cached tokens prove nothing.
    if exchange.must_miss_cache and not moves:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        if cached:
            detail = f"it reused the KV of {cached} tokens from before a commit"
            yield Breach("invariant 8", detail)


def _check_one_result(exchange: Exchange, output: Output) -> Iterator[Breach]:
    wrong_count = exchange.ending == "complete" and len(output.finishes) != 1
    if wrong_count or output.chunks_after_finish:
        detail = f"results {output.finishes}, and {output.chunks_after_finish} chunks after"
        yield Breach("invariant 4", detail)


def _check_result(history: History, exchange: Exchange, output: Output) -> Iterator[Breach]:
    """A finished choice's reason and text must fit its tokens."""
    request = exchange.request
    finish = output.finishes[0]
    count = len(output.tokens)

    expected_text = _TOKENIZER.decode(output.tokens)
    text_after_stop = ""
    if request.stop and request.stop in expected_text:
        expected_finish = "stop"
        expected_text, _, text_after_stop = expected_text.partition(request.stop)
    elif count == request.max_tokens:
        expected_finish = "length"
    else:
        expected_finish = "abort"

    if finish != expected_finish or text_after_stop or count > request.max_tokens:
        length = f"{count} of {request.max_tokens} tokens"
        yield Breach("invariant 4", f"{finish!r} after {length}, with stop {request.stop!r}")
    elif finish == "abort" and not _may_be_aborted(history, exchange):
        yield Breach("no lost stream", "it was aborted, and nobody had asked for that")
    if request.route != "generate" and output.text != expected_text:
        detail = f"the text is {output.text!r}, and the tokens say {expected_text!r}"
        yield Breach("right tokens", detail)


def _may_be_aborted(history: History, exchange: Exchange) -> bool:
    if exchange.must_abort:
        return True
    return any(period.overlaps(exchange.period) for period in history.abort_periods)


# Its tokens and their labels


def _check_tokens(history: History, exchange: Exchange, index: int) -> Iterator[Breach]:
    output = exchange.outputs[index]
    if output.finishes:
        # A choice's spans come with its finish reason.
        spans = output.spans or []
        labels = _labels_of(spans)
        if output.spans != _spans_of(labels) or len(labels) != len(output.tokens):
            detail = f"the spans {output.spans} don't tile {len(output.tokens)} tokens"
            yield Breach("invariant 7", detail)
            return
        if output.labels and output.labels != labels:
            detail = f"the chunks said {_spans_of(output.labels)}, and the spans say {spans}"
            yield Breach("invariant 7", detail)
        if labels:
            yield from _check_labels(history, exchange, index, labels)
    elif output.labels:
        yield from _check_labels(history, exchange, index, output.labels)
    else:
        yield from _check_unlabelled(history, exchange, index)


def _check_labels(
    history: History, exchange: Exchange, index: int, labels: list[str]
) -> Iterator[Breach]:
    """`labels` has the weight version that the fleet gave for each of the choice's tokens."""
    versions = _servable_versions(history)
    unknown = set(labels) - set(versions)
    if unknown:
        detail = f"{sorted(unknown)} sampled tokens without ever being committed"
        yield Breach("invariant 7", detail)
        return

    spans = _spans_of(labels)
    if _predict(versions, exchange, index, spans) != exchange.outputs[index].tokens:
        yield Breach("invariant 7", f"the tokens are not those of their labels, {spans}")

    oldest_first = list(versions)
    positions = [oldest_first.index(span["version"]) for span in spans]
    if positions != sorted(positions):
        yield Breach("invariant 7", f"it went back to older weights: {spans}")

    for newer in oldest_first[positions[0] + 1 :]:
        if versions[newer].committed_by < exchange.period.began:
            detail = f"it began on {labels[0]} after the commit of {newer} had returned"
            yield Breach("invariant 8", detail)


def _check_unlabelled(history: History, exchange: Exchange, index: int) -> Iterator[Breach]:
    """The generate route labels tokens only at the end, so a broken-off stream has no labels.

    Its tokens may then come from any versions, so long as they never go back to an older one.
    """
    versions = _servable_versions(history)
    tokens = exchange.outputs[index].tokens
    candidates = list(versions)
    for position, token in enumerate(tokens):
        while candidates:
            one_token = _spans_of([candidates[0]])
            if _predict(versions, exchange, index, one_token, skip=position) == [token]:
                break
            del candidates[0]
        if not candidates:
            yield Breach("right tokens", f"no weights give token {position}")
            return


def _servable_versions(history: History) -> dict[str, WeightVersion]:
    return {label: version for label, version in history.versions.items() if version.may_serve}


def _predict(
    versions: Mapping[str, WeightVersion],
    exchange: Exchange,
    index: int,
    spans: list[Json],
    skip: int = 0,
) -> list[int]:
    """The tokens that `spans` must hold, if they follow the choice's first `skip` tokens."""
    seed = exchange.request.seed
    return expected_tokens(
        prompt=[*exchange.prompt, *exchange.outputs[index].tokens[:skip]],
        spans=spans,
        checkpoints={label: version.checkpoint for label, version in versions.items()},
        seed=seed,
        choice=index if seed else 0,  # greedy choices are all alike
    )


def _spans_of(labels: list[str]) -> list[Json]:
    spans = []
    start = 0
    for label, run in groupby(labels):
        end = start + len(list(run))
        spans.append({"version": label, "start": start, "end": end})
        start = end
    return spans


def _labels_of(spans: list[Json]) -> list[str]:
    labels = []
    for span in spans:
        labels += [span["version"]] * (span["end"] - span["start"])
    return labels
