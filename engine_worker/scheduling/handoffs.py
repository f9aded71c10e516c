"""Which sequences take their prompt's KV from a prefill worker, and when they give that up.

`backends/stepped/handoff.py` moves the bytes.
"""

from engine_worker.scheduling.queue import SequenceQueue
from engine_worker.scheduling.sequence import Sequence


def expect_handoff(sequences: list[Sequence], url: str) -> None:
    """The first of one prompt's choices pulls its KV. The others follow, and share it."""
    for sequence in sequences:
        sequence.prefilled_elsewhere = True
    first = sequences[0]
    first.pull_url = url
    first.followers = sequences[1:]


def give_up_on(queue: SequenceQueue, worker_url: str) -> None:
    """Each queued hand-off from a worker that hangs would hold a slot for a whole timeout."""
    for sequence in list(queue.waiting):
        if sequence.pull_url and sequence.pull_url.startswith(f"{worker_url}/"):
            queue.stop_pulling(sequence)


def forget_handoffs(queue: SequenceQueue) -> None:
    """Compute and score here, after all, each handed-off prompt that has no output yet."""
    for sequence in queue.sequences.values():
        if sequence.prefilled_elsewhere and not sequence.output_len:
            sequence.prefilled_elsewhere = False
            queue.stop_pulling(sequence)
            if sequence.state == "running":
                queue.preempt(sequence)
