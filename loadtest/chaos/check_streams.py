"""Judges each exchange: how it ended, and every token and label of its choices."""

from collections.abc import Iterator
from itertools import groupby
from typing import Protocol

from loadtest.chaos.history import Breach, Exchange, History, Json, Output, WeightVersion
from loadtest.chaos.spans import Label, labels_of, spans_of
from loadtest.harness.checkpoints import byte_tokenizer

_TOKENIZER = byte_tokenizer()
# The bytes 0x80 and 0xBF. Whatever character has been begun, one of the two can come next in it.
_CONTINUATION_TOKENS = [_TOKENIZER.encode(character).ids[-1] for character in "\x80\xbf"]


class Reference(Protocol):
    """Knows what an engine must give. Its methods say what is wrong with a choice, if anything."""

    tokens_checked: int

    def flaw_in_labelled(self, exchange: Exchange, index: int, spans: list[Json]) -> str | None: ...

    def flaw_in_unlabelled(self, exchange: Exchange, index: int) -> str | None: ...


def check_streams(history: History, reference: Reference) -> Iterator[Breach]:
    for exchange in history.exchanges:
        if exchange.ending is None:
            continue  # the run itself was broken off
        where = f"{exchange.id} on {exchange.gateway}, {exchange.period}"
        for breach in _check_exchange(history, reference, exchange):
            yield Breach(breach.promise, f"{where}: {breach.detail}")


def _check_exchange(history: History, reference: Reference, exchange: Exchange) -> Iterator[Breach]:
    yield from _check_ending(history, exchange)
    yield from _check_absences(history, exchange)
    if exchange.ending == "complete":
        yield from _check_usage(exchange)
    for output in exchange.outputs:
        yield from _check_one_result(exchange, output)
        if output.finishes:
            yield from _check_result(history, exchange, output)
    for index in range(len(exchange.outputs)):
        yield from _check_tokens(history, reference, exchange, index)


# How it ended


def _check_ending(history: History, exchange: Exchange) -> Iterator[Breach]:
    ending = exchange.ending
    if ending == "quiet":
        yield Breach("no quiet end", "the stream ended cleanly without [DONE]")
    elif ending == "stuck" and exchange.must_abort:
        yield Breach("invariant 5", "it went on after an abort that named it had returned")
    elif ending == "interrupted":
        if not (exchange.request.text_only and _may_be_aborted(history, exchange)):
            yield Breach("no lost stream", f"it had no reason to fail: {exchange.detail}")
    elif ending in ("error", "stuck") or (
        ending == "cut" and not _was_on_a_killed_process(history, exchange)
    ):
        yield Breach("no lost stream", f"{ending}, status {exchange.status}: {exchange.detail}")


def _check_absences(history: History, exchange: Exchange) -> Iterator[Breach]:
    """A request lacks its adapter when that has been unloaded, and only then."""
    period = exchange.period
    absences = [each for each in history.absences if each.name == exchange.request.adapter]
    may_be_absent = any(absence.possible.overlaps(period) for absence in absences)
    if exchange.ending == "no adapter" and not may_be_absent:
        yield Breach("no lost stream", f"its adapter was loaded: {exchange.detail}")
    is_absent = any(absence.certain and absence.certain.contains(period) for absence in absences)
    if is_absent and any(output.tokens for output in exchange.outputs):
        yield Breach("invariant 8", "it was answered after its adapter had been unloaded")


def _was_on_a_killed_process(history: History, exchange: Exchange) -> bool:
    kills = history.faults_of("kill-gateway", exchange.gateway)
    for kill in history.faults_of("kill-gateway-child", exchange.gateway):
        # A sibling of the victim lives to log its requests, so one that nobody logged is not its.
        if exchange.child in (None, kill.child):
            kills.append(kill)
    return any(kill.period.overlaps(exchange.period) for kill in kills)


def _check_usage(exchange: Exchange) -> Iterator[Breach]:
    usage = exchange.usage
    received = sum(len(output.tokens) for output in exchange.outputs)
    if not usage or usage["completion_tokens"] != received:
        yield Breach("right tokens", f"{received} tokens came, and usage is {usage}")
        return
    # A request that changed workers may have come back to blocks that it had computed itself, so
    # its cached tokens prove nothing.
    if exchange.must_miss_cache and not exchange.moves:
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

    expected_text = _text_of(output.tokens)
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
    elif finish == "abort" and request.text_only:
        yield Breach("no quiet end", f"a caller that is no trainer got {count} tokens and no error")
    elif finish == "abort" and not _may_be_aborted(history, exchange):
        yield Breach("no lost stream", "it was aborted, and nobody had asked for that")
    if request.route != "generate" and output.text != expected_text:
        detail = f"the text is {output.text!r}, and the tokens say {expected_text!r}"
        yield Breach("right tokens", detail)


def _text_of(tokens: list[int]) -> str:
    """A reply leaves out a last character that its tokens have only begun."""
    text: str = _TOKENIZER.decode(tokens)
    for token in _CONTINUATION_TOKENS:
        if len(_TOKENIZER.decode([*tokens, token])) == len(text):
            return text[:-1]
    return text


def _may_be_aborted(history: History, exchange: Exchange) -> bool:
    if exchange.must_abort:
        return True
    return any(period.overlaps(exchange.period) for period in history.abort_periods)


# Its tokens and their labels


def _check_tokens(
    history: History, reference: Reference, exchange: Exchange, index: int
) -> Iterator[Breach]:
    output = exchange.outputs[index]
    if output.finishes and not exchange.request.text_only:
        # A choice's spans come with its finish reason.
        spans = output.spans or []
        labels = labels_of(spans)
        if output.spans != spans_of(labels) or len(labels) != len(output.tokens):
            detail = f"the spans {output.spans} don't tile {len(output.tokens)} tokens"
            yield Breach("invariant 7", detail)
            return
        if output.labels and output.labels != [label.version for label in labels]:
            said = spans_of(list(map(Label, output.labels)))
            detail = f"the chunks said {said}, and the spans say {spans}"
            yield Breach("invariant 7", detail)
        if labels:
            yield from _check_labels(history, reference, exchange, index, labels)
    elif output.labels and not exchange.request.adapter:
        labels = list(map(Label, output.labels))
        yield from _check_labels(history, reference, exchange, index, labels)
    else:
        # The generate route labels tokens only at the end, so a broken-off stream has no labels.
        # Nor has an unstreamed reply of text only. An adapter's chunks don't name the base's.
        flaw = reference.flaw_in_unlabelled(exchange, index)
        if flaw:
            yield Breach("right tokens", flaw)


def _check_labels(
    history: History, reference: Reference, exchange: Exchange, index: int, labels: list[Label]
) -> Iterator[Breach]:
    """`labels` has the versions that the fleet gave for each of the choice's tokens."""
    bases = history.servable_versions()
    name = exchange.request.adapter
    adapters = history.versions_of(name)
    for label in dict.fromkeys(labels):
        is_its_adapter = label.adapter in adapters if name else label.adapter is None
        if label.base not in bases or not is_its_adapter:
            detail = f"{label} sampled tokens without ever being committed for {name or 'the base'}"
            yield Breach("invariant 7", detail)
            return

    flaw = reference.flaw_in_labelled(exchange, index, spans_of(labels))
    if flaw:
        yield Breach("invariant 7", flaw)
    yield from _check_order(exchange, [label.base for label in labels], bases)
    if name:
        yield from _check_order(exchange, [label.version for label in labels], adapters)


def _check_order(
    exchange: Exchange, labels: list[str], versions: dict[str, WeightVersion]
) -> Iterator[Breach]:
    used = [label for label, _ in groupby(labels)]
    oldest_first = list(versions)
    positions = list(map(oldest_first.index, used))
    if positions != sorted(positions):
        yield Breach("invariant 7", f"it went back to older weights: {used}")

    for newer in oldest_first[positions[0] + 1 :]:
        if versions[newer].committed_by < exchange.period.began:
            detail = f"it began on {labels[0]} after the commit of {newer} had returned"
            yield Breach("invariant 8", detail)
