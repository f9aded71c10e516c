import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.kernels.cuda.kernel_batch import (
    MERGE_FIELDS,
    MOST_SEGMENTS,
    TILE_FIELDS,
    Layout,
    pack,
)
from tests.engine_worker.torch_engine.driving import chunk

GPU_TESTS = Path(__file__).parents[2] / "gpu"


def run_interpreted(file_name):
    """What pytest prints for a file of the GPU's tests, of which none may fail."""
    # A process of its own, because Triton reads the variable when it is first imported.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", str(GPU_TESTS / file_name)]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_kernels_and_the_graphs_static_array_under_tritons_interpreter():
    assert "skipped" not in run_interpreted("test_kernels.py")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(1, 300) | st.integers(1, 40_000), min_size=1, max_size=12),
    st.integers(0, 3),
)
def test_any_decodes_fit_the_layout_of_their_graph(lengths, padding):
    size = len(lengths) + padding
    decodes = Batch.of([chunk([1] * end, range(2500), end - 1) for end in lengths])
    layout, array = pack(decodes, tile_rows=32, pad_to=size)
    assert layout == Layout(rows=size, decodes=size, prefill_tiles=0)
    kernel_batch = layout.view(torch.from_numpy(array))
    tiles = kernel_batch.decode_tiles.view(-1, TILE_FIELDS)
    merges = kernel_batch.merges.view(-1, MERGE_FIELDS)
    assert kernel_batch.slots[len(lengths) :].tolist() == [-1] * padding
    assert merges[:, 0].tolist() == list(range(size))
    assert merges[:, 2].sum() == tiles[:, 1].sum()
    for (row, first, segments), length in zip(merges.tolist(), lengths, strict=False):
        assert 1 <= segments <= MOST_SEGMENTS
        mine = tiles[first : first + segments, [0, 2, 4, 5]].tolist()
        assert mine == [[row, length - 1, segment, segments] for segment in range(segments)]
