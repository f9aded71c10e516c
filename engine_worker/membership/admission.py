"""Who may join a worker's queue, and who may leave it for another's."""

from collections.abc import Mapping

from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Request, Sequence
from engine_worker.scheduling.step import Adapter, SequenceId
from tidegate.protocol.commands import Submit
from tidegate.protocol.messages import Refusal
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.prompts import UnreadPrompt


def refusal(
    queue: SequenceQueue, submit: Submit, max_waiting: int, already_held: int
) -> Refusal | None:
    """Why a request doesn't fit the worker's adapters, its context or its queue."""
    # One that is held has its adapter already, and goes on as if it were running.
    if submit.adapter and not already_held:
        adapter = queue.adapters.get(submit.adapter)
        if not adapter or adapter.generation < submit.adapter_generation:
            return Refusal("unavailable", "the worker lacks the adapter")
    context = queue.max_model_len
    longest = max(len(submit.prompts[each.prompt]) + len(each.output) for each in submit.choices)
    least_output = 1 if submit.sampling.max_tokens else 0
    if longest + least_output > context:
        message = f"{longest} tokens leave no room in this worker's context of {context}"
        return Refusal("invalid", message, "prompt")
    if submit.continuation:
        return None

    caller = submit.caller
    share = queue.shares.by_caller.get(caller.name)
    # A request with more choices than a limit would be refused at every retry. So a caller with
    # nothing in the queue may send one of any size.
    if not share or share.queued == already_held:
        return None
    own_queue = share.queued - already_held + len(submit.choices)
    starting = min(queue.free_slots, share.allowance)
    if caller.max_waiting is not None and own_queue - starting > caller.max_waiting:
        message = f"caller {caller.name!r} is at its limit of {caller.max_waiting} waiting choices"
        return Refusal("caller_limit", message)
    # One caller may fill the whole queue, but that keeps no other from its share of it.
    is_full = queue.queued - already_held + len(submit.choices) > max_waiting
    if is_full and own_queue > max_waiting * queue.shares.fraction_of_queue(caller):
        return Refusal("overloaded", f"the queue is at its limit of {max_waiting} choices")
    return None


def sequences_of(
    link: str, submit: Submit, now: float, adapters: Mapping[str, Adapter]
) -> list[Sequence]:
    sequences = []
    adapter = adapters[submit.adapter] if submit.adapter else None
    request = Request([(link, start.key) for start in submit.choices], submit.no_requeue)
    request.holds_updates = submit.holds_updates
    prompt_hashes: list[list[bytes]] = [[] for _ in submit.prompts]
    for index, start in enumerate(submit.choices):
        prompt = submit.prompts[start.prompt]
        if submit.images and submit.images[start.prompt] and isinstance(prompt, UnreadPrompt):
            prompt = prompt.read()  # its images are made ready before it joins the queue
        tokens, unread = _tokens_or_unread(prompt, start.output)
        sequence = Sequence(
            id=(link, start.key),
            tokens=tokens,
            unread=unread,
            prompt_len=len(prompt),
            sampling=submit.sampling,
            choice=start.choice,
            caller=submit.caller,
            priority=submit.priority if submit.caller.may_jump else 0,
            own_priority=submit.priority,
            request=request,
            cache_salt=submit.cache_salt,
            arrived_at=now,
            prefill_only=submit.handoff == "give",
            prompt_hashes=prompt_hashes[start.prompt],
            adapter=adapter,
            prompt_index=start.prompt,
            experts_from=submit.experts_from[index] if submit.experts_from else None,
            pooled=submit.pooled[start.prompt] if submit.pooled else PooledInput(),
        )
        sequences.append(sequence)
    return sequences


def _tokens_or_unread(
    prompt: list[int] | UnreadPrompt, output: list[int]
) -> tuple[list[int], UnreadPrompt | None]:
    if isinstance(prompt, UnreadPrompt):
        if not output:
            return [], prompt
        prompt = prompt.read()
    return (prompt + output if output else prompt), None


def movable(queue: SequenceQueue, link: str, choices: int, *, is_leaving: bool) -> list[SequenceId]:
    """Whole requests of a link that haven't started, with about that many choices in all.

    They are the ones that would start next, since they are bound for free slots.
    """
    chosen: dict[SequenceId, None] = {}  # an ordered set
    for sequence in sorted(queue.waiting, key=queue.shares.claim):
        if len(chosen) >= choices:
            break
        request = sequence.request
        pinned = request.started or sequence.prefill_only or (request.no_requeue and not is_leaving)
        # No worker would accept it again.
        is_unloaded = sequence.adapter and sequence.adapter.name not in queue.adapters
        # It waits for its caller's limit, and is in nobody's way.
        is_held_back = not (is_leaving or queue.shares.by_caller[sequence.caller.name].allowance)
        if sequence.id[0] == link and not (pinned or is_unloaded or is_held_back):
            chosen |= dict.fromkeys(request.ids)
    return list(chosen)
