"""From an episode's calls to its trajectories, and to their JSON. Nothing here does I/O.

A trajectory is a line of calls, each of which goes on from the one before.

- A call that another went on from has reached the agent, and always counts.
- Any other is left out if its client had left, or if it was retried.
- Calls that are the same token for token are one, but for the choices of a reply.
- Where lines branch, the calls that they share count in the loss of the first alone.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import orjson
import xxhash

from gateway.api.stored.episode_records import Call, pack_tokens
from gateway.api.stored.retries import retried_among
from gateway.text.lazy_json import base64_in_pieces

_NUMBERS_PER_PIECE = 1 << 14
_BYTES_PER_PIECE = 1 << 17
_NO_MASK = np.empty(0, np.int32)


class LeftOut(NamedTuple):
    call: Call
    reason: str  # abandoned, retried or duplicate
    duplicate_of: Call | None = None


class Tree(NamedTuple):
    parents: dict[Call, Call | None]  # of the calls that count, in order
    left_out: list[LeftOut]


class Trajectory(NamedTuple):
    calls: list[Call]
    shared: int  # how many of the first count in an earlier trajectory's loss


def tree_of(calls: Sequence[Call], keep_retried: bool = False) -> Tree:
    """`calls` are all of an episode's, in the order in which they were recorded."""
    wholes: dict[str | None, bytes] = {None: b""}  # by a call's name, a hash of all up to its end
    for call in calls:
        wholes[call.name] = _hash(wholes[call.parent], call)

    retried = set() if keep_retried else retried_among(calls)
    continued = {call.parent for call in calls}
    tree = Tree({}, [])
    counted: dict[bytes, Call] = {}
    for call in calls:
        if call.is_abandoned and call.name not in continued:
            tree.left_out.append(LeftOut(call, "abandoned"))
        elif call in retried:
            tree.left_out.append(LeftOut(call, "retried"))
        elif wholes[call.name] in counted:
            tree.left_out.append(LeftOut(call, "duplicate", counted[wholes[call.name]]))
        else:
            counted[wholes[call.name]] = call
            tree.parents[call] = counted[wholes[call.parent]] if call.parent else None
    return tree


def trajectories_of(tree: Tree) -> Iterator[Trajectory]:
    """In the order in which they ended. Each is made when it is asked for, as they may be many."""
    inner = set(tree.parents.values())
    in_a_loss: set[Call] = set()
    for last in tree.parents:
        if last in inner:
            continue
        calls = [last]
        while parent := tree.parents[calls[-1]]:
            calls.append(parent)
        yield Trajectory(calls[::-1], shared=len(in_a_loss.intersection(calls)))
        in_a_loss.update(calls)


def _hash(before: bytes, call: Call) -> bytes:
    """Images of one size have the same tokens, and so may two adapters' replies."""
    facts = call.facts
    others = [len(call.prompt), facts.get("images"), facts.get("model"), facts.get("choice", 0)]
    return xxhash.xxh3_128_digest(before + orjson.dumps(others) + pack_tokens(call))


# JSON comes in pieces that are quickly made, so that other work can go on between them.


def episode_json(head: dict[str, Any], tree: Tree) -> Iterator[bytes]:
    yield orjson.dumps(head).removesuffix(b"}")
    yield b',"trajectories":['
    for index, trajectory in enumerate(trajectories_of(tree)):
        yield b"," if index else b""
        yield from _trajectory_json(trajectory)
    yield from _list(b'],"left_out":', map(_left_out_json, tree.left_out))
    yield b"}"


def _left_out_json(left_out: LeftOut) -> bytes:
    fields = left_out.call.facts | {"reason": left_out.reason}
    if left_out.duplicate_of:
        fields["duplicate_of"] = left_out.duplicate_of.facts.get("id")
    return orjson.dumps(fields)


def _trajectory_json(trajectory: Trajectory) -> Iterator[bytes]:
    calls = trajectory.calls
    ends = list(accumulate(len(call.prompt) + len(call.output) for call in calls))
    logprobs = np.zeros(ends[-1], np.float32)
    loss_mask = np.zeros(ends[-1], np.uint8)
    spans = []
    stretches = []
    for index, (call, end) in enumerate(zip(calls, ends, strict=True)):
        output_start = end - len(call.output)
        is_sampled = ~np.isnan(call.logprobs)
        logprobs[output_start:end] = np.where(is_sampled, call.logprobs, 0)
        if index >= trajectory.shared:
            loss_mask[output_start:end] = is_sampled
        for span in call.spans:
            place = {"start": output_start + span.start, "end": output_start + span.end}
            spans.append(dataclasses.asdict(span) | place)
        start = output_start - len(call.prompt)
        stretches.append(call.facts | {"start": start, "output_start": output_start, "end": end})
        yield b""

    tokens = np.concatenate([ids for call in calls for ids in (call.prompt, call.output)])
    yield from _list(b'{"token_ids":', _numbers(tokens))
    yield from _list(b',"loss_mask":', _numbers(loss_mask))
    yield from _list(b',"logprobs":', _numbers(logprobs))
    yield from _list(b',"weight_versions":', map(orjson.dumps, spans))
    yield from _list(b',"calls":', map(orjson.dumps, stretches))
    if any(call.masks is not None for call in calls):
        yield b',"sampling_masks":['
        yield from _masks(calls)
        yield b"]"
    if any(call.routed_experts is not None for call in calls):
        yield b',"routed_experts":'
        yield from _routed_experts(calls, positions=ends[-1] - 1)
    yield b"}"


def _list(opening: bytes, items: Iterable[bytes]) -> Iterator[bytes]:
    yield opening + b"["
    for index, item in enumerate(items):
        yield b"," + item if index else item
    yield b"]"


def _numbers(array: npt.NDArray[Any]) -> Iterator[bytes]:
    for start in range(0, len(array), _NUMBERS_PER_PIECE):
        piece = array[start : start + _NUMBERS_PER_PIECE]
        yield orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]


def _masks(calls: list[Call]) -> Iterator[bytes]:
    """Null for a token that has none."""
    comma = b""
    for call in calls:
        masks = call.masks or ()
        without = len(call.prompt) + len(call.output) - len(masks)
        for mask in chain(repeat(_NO_MASK, without), masks):
            if len(mask):
                yield from _list(comma, _numbers(mask))
            else:
                yield comma + b"null"
            comma = b","


def _routed_experts(calls: list[Call], positions: int) -> Iterator[bytes]:
    """Null unless each token but the last has its row, since a gap would shift the later ones."""
    parts = [call.routed_experts for call in calls if call.routed_experts is not None]
    if sum(map(len, parts)) != positions:
        yield b"null"
        return
    shape = (positions, *parts[0].shape[1:])
    yield orjson.dumps({"shape": shape, "dtype": parts[0].dtype.name}).removesuffix(b"}")
    yield b',"data":"'
    yield from base64_in_pieces(piece for part in parts for piece in _bytes_of(part))
    yield b'"}'


def _bytes_of(array: npt.NDArray[Any]) -> Iterator[bytes]:
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, len(data), _BYTES_PER_PIECE):
        yield data[start : start + _BYTES_PER_PIECE].tobytes()
