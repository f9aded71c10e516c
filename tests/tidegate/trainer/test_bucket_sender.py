import pytest

from tidegate import FleetError
from tidegate.trainer.bucket_sender import choose_route
from tidegate.transfer.buckets import Answer, Route

TRAINER = Answer("gpu 0", "2.28.9")
BESIDE = Answer("gpu 0", "2.28.9", shares_memory=True)
ELSEWHERE = Answer("gpu 1", "2.28.9")
OTHER_NCCL = Answer("gpu 2", "2.27.5")
ON_THE_CPU = Answer(None, None)


@pytest.mark.parametrize(
    ("workers", "route", "warning"),
    [
        ([BESIDE], Route("gloo", ()), ""),
        ([BESIDE, ELSEWHERE], Route("nccl", (2,)), ""),
        ([ELSEWHERE, ON_THE_CPU], Route("gloo", (1, 2)), ""),
        ([ELSEWHERE, ELSEWHERE], Route("gloo", (1, 2)), "on one GPU"),
        ([Answer("gpu 0", "2.28.9", sharing_error="no IPC")], Route("gloo", (1,)), "no IPC"),
        ([ELSEWHERE, OTHER_NCCL], Route("gloo", (1, 2)), "2.28.9 and a worker's is 2.27.5"),
    ],
)
def test_the_route_is_the_fastest_that_can_work(caplog, workers, route, warning):
    assert choose_route(TRAINER, workers, asked=None) == route
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_nccl_that_is_asked_for_and_cannot_work_names_both_versions():
    with pytest.raises(FleetError, match=r"2\.28\.9 and a worker's is 2\.27\.5"):
        choose_route(TRAINER, [OTHER_NCCL], asked="nccl")
