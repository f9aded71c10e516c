import threading

import pytest

from engine_worker.checkpoints.tensor import WeightsError
from engine_worker.updates.writers import Writers
from loadtest.harness.waiting import hold
from tidegate.runtime.threads import start_thread


def write(writers, turn):
    with writers.writing(turn):
        return threading.get_ident()


def test_a_turn_waits_for_an_abandoned_write_and_no_later_one_begins():
    writers = Writers()
    abandoned = writers.next_turn()
    with writers.writing(abandoned):
        assert start_thread(lambda: write(writers, abandoned)).result(5)
        skipped = writers.next_turn()
        skipped_write = start_thread(lambda: write(writers, skipped))
        hold(lambda: not skipped_write.done(), 0.05)
        present = writers.next_turn()
        present_write = start_thread(lambda: write(writers, present))
        assert isinstance(skipped_write.exception(5), WeightsError)
        hold(lambda: not present_write.done(), 0.05)
    assert present_write.result(5)
    with pytest.raises(WeightsError):
        write(writers, abandoned)
