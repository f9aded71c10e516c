"""Streams and pinned memory, with a stand-in for CUDA's side of the calls."""

import contextlib
from unittest import mock

import pytest
import torch

from engine_worker.engines.fallbacks import Fallbacks
from engine_worker.torch_engine import transfer
from engine_worker.torch_engine.parameters import fixed, pinning
from engine_worker.torch_engine.parameters.tensor_buffer import beside_the_steps
from loadtest.harness.checkpoints import write_checkpoint
from tests.engine_worker.torch_engine.driving import boot, tensors_of

SECOND_GPU = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    stand_in = mock.MagicMock()
    stand_in.Stream.side_effect = lambda device: object()
    for name in ("Stream", "stream", "device", "cudart"):
        monkeypatch.setattr(torch.cuda, name, getattr(stand_in, name))
    yield stand_in
    transfer.stream_for.cache_clear()


def test_each_purpose_keeps_one_stream_which_is_left_on_its_own_device(cuda):
    for purpose in ("staging", "exports", "staging"):
        with beside_the_steps(SECOND_GPU, purpose):
            pass
    first, second, third = (call.args[0] for call in cuda.stream.call_args_list)
    assert first is third is not second
    assert {call.args[0] for call in cuda.device.call_args_list} == {SECOND_GPU}
    assert [call[0] for call in cuda.mock_calls[-2:]] == ["stream().__exit__", "device().__exit__"]


@pytest.mark.parametrize("status", [0, 2])
def test_a_sleeps_copy_is_unpinned_if_and_only_if_it_was_pinned(cuda, status):
    runtime = cuda.cudart.return_value
    runtime.cudaHostRegister.return_value = status
    weights = torch.arange(10_000).to(torch.uint8)
    fallbacks = Fallbacks()
    with contextlib.ExitStack() as undo:
        copy = pinning.copy_to_pinned(weights, fallbacks, undo)
        assert copy.equal(weights)
        runtime.cudaHostRegister.assert_called_once_with(copy.data_ptr(), 10_000, 0)
        assert not runtime.cudaHostUnregister.called
    unpinned = [call.args[0] for call in runtime.cudaHostUnregister.call_args_list]
    assert (unpinned, list(fallbacks.causes)) == (
        ([], ["pinning"]) if status else ([copy.data_ptr()], [])
    )


def test_an_export_in_pieces_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(fixed, "_EXPORTED_PIECE_BYTES", 999)
    folder = write_checkpoint(tmp_path)
    engine = boot(folder, dtype="float32", staging="device")
    for name, tensor in tensors_of(folder).items():
        assert engine.export(name).data.tobytes() == tensor.numpy().tobytes()
