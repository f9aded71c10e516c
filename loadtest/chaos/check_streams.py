"""Judges each exchange: how it ended, and every token and label of its choices."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from loadtest.chaos.history import Breach, Exchange, History, Json, Output
from loadtest.harness.checkpoints import byte_tokenizer
from loadtest.harness.simulation import expected_tokens

Finding = tuple[str, str]
_TOKENIZER = byte_tokenizer()


def check_streams(history: History, moves: Mapping[str, int]) -> Iterator[Breach]:
    """`moves` is how often each request changed workers, by id."""
    for exchange in history.exchanges:
        if exchange.ending is None:
            continue  # the run itself was broken off
        findings = [*_ending(history, exchange), *_usage(exchange, moves.get(exchange.id, 0))]
        for output in exchange.outputs:
            findings += _terminal(history, exchange, output)
        for index, output in enumerate(exchange.outputs):
            findings += _tokens(history, exchange, output, index)
        period = exchange.period
        for promise, detail in findings:
            where = (
                f"{exchange.id} on {exchange.gateway}, {period.began:.2f} to {period.ended:.2f} s"
            )
            yield Breach(promise, f"{where}: {detail}")


def _ending(history: History, exchange: Exchange) -> Iterator[Finding]:
    killed = any(
        (fault.kind, fault.target) == ("kill-gateway", exchange.gateway)
        and fault.period.overlaps(exchange.period)
        for fault in history.faults
    )
    if exchange.ending == "quiet":
        yield "no quiet end", "the stream ended cleanly without [DONE]"
    elif exchange.ending == "stuck" and exchange.must_abort:
        yield "invariant 5", "it went on after an abort that named it had returned"
    elif exchange.ending in ("error", "stuck") or (exchange.ending == "cut" and not killed):
        yield "no lost stream", f"{exchange.ending}, status {exchange.status}: {exchange.detail}"


def _usage(exchange: Exchange, moves: int) -> Iterator[Finding]:
    if exchange.ending != "complete":
        return
    usage, received = exchange.usage, sum(len(output.tokens) for output in exchange.outputs)
    if not usage or usage["completion_tokens"] != received:
        yield "right tokens", f"{received} tokens came, and usage is {usage}"
    # A request that moved may have come back to the blocks that it had computed itself.
    elif (
        exchange.must_be_cold
        and not moves
        and (cached := usage["prompt_tokens_details"]["cached_tokens"])
    ):
        yield "invariant 8", f"it reused the KV of {cached} tokens from before a commit"


def _terminal(history: History, exchange: Exchange, output: Output) -> Iterator[Finding]:
    order, count = exchange.order, len(output.tokens)
    if output.chunks_after_finish or (exchange.ending == "complete" and len(output.finishes) != 1):
        yield (
            "invariant 4",
            f"results {output.finishes}, and {output.chunks_after_finish} chunks after",
        )
    if not output.finishes:
        return
    finish, text = output.finishes[0], _TOKENIZER.decode(output.tokens)
    shown, stop, beyond = text.partition(order.stop) if order.stop else (text, "", "")
    due = "stop" if stop else "length" if count == order.max_tokens else "abort"
    if finish != due or beyond or count > order.max_tokens:
        yield (
            "invariant 4",
            f"{finish!r} after {count} of {order.max_tokens} tokens, with stop {order.stop!r}",
        )
    elif finish == "abort" and not (
        exchange.must_abort
        or any(period.overlaps(exchange.period) for period in history.abort_periods)
    ):
        yield "no lost stream", "it was aborted, and nobody had asked for that"
    if order.route != "generate" and output.text != shown:
        yield "right tokens", f"the text is {output.text!r}, and the tokens say {shown!r}"


def _tokens(history: History, exchange: Exchange, output: Output, index: int) -> Iterator[Finding]:
    versions = {label: version for label, version in history.versions.items() if version.may_serve}
    checkpoints = {label: version.checkpoint for label, version in versions.items()}
    seed = exchange.order.seed

    def predict(given: list[int], labels: list[str]) -> list[int]:
        prompt = [*exchange.prompt, *given]
        return list(
            expected_tokens(prompt, _spans(labels), checkpoints, seed, index if seed else 0)
        )

    labels = output.labels
    if output.finishes:
        spans = output.spans or []
        labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
        if output.spans != _spans(labels) or len(labels) != len(output.tokens):
            yield "invariant 7", f"the spans {output.spans} don't tile {len(output.tokens)} tokens"
            return
        if output.labels and output.labels != labels:
            yield (
                "invariant 7",
                f"the chunks said {_spans(output.labels)}, and the spans say {spans}",
            )
    elif not labels:
        # A broken-off stream of the generate route has no labels, so any that never go back will do.
        candidates = list(versions)
        for at, token in enumerate(output.tokens):
            while candidates and predict(output.tokens[:at], candidates[:1]) != [token]:
                del candidates[0]
            if not candidates:
                yield "right tokens", f"no weights give token {at}"
                break
        return
    if not labels:
        return
    if unknown := set(labels) - versions.keys():
        yield "invariant 7", f"{sorted(unknown)} sampled tokens without ever being committed"
        return
    if predict([], labels) != output.tokens:
        yield "invariant 7", f"the tokens are not those of their labels, {_spans(labels)}"
    ranks = [list(versions).index(label) for label, _ in groupby(labels)]
    if ranks != sorted(ranks):
        yield "invariant 7", f"it went back to older weights: {_spans(labels)}"
    for label in list(versions)[ranks[0] + 1 :]:
        if versions[label].committed_by < exchange.period.began:
            yield "invariant 8", f"it began on {labels[0]} after the commit of {label} had returned"


def _spans(labels: list[str]) -> list[Json]:
    spans: list[Json] = []
    for label, run in groupby(labels):
        start = spans[-1]["end"] if spans else 0
        spans.append({"version": label, "start": start, "end": start + len(list(run))})
    return spans
