"""Each of vLLM's two rendezvous leads from the HTTP call to NCCL, and on to committed weights.

A library with NCCL's signatures stands in for it. It takes the unique id for a folder's path, notes
there who has joined, and reads its broadcasts from a file there.
"""

import base64
import ctypes
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from loadtest.harness.processes import ROOT
from tests.support import files_as_gpu
from tests.support.packing import listing, pack_cut
from tests.support.settings import FOR_TRAINERS
from tests.support.vllm_trainer import HOST
from tests.support.weights import assert_holds, new_weights, write_odd_checkpoint
from tidegate.transfer import group

BUFFER = 20_007
STAND_IN = """
#include <stdio.h>
#include <unistd.h>
typedef struct { char internal[128]; } Id;
const char *ncclGetErrorString(int status) { return "the stand-in has no such file or bytes"; }
int ncclCommInitRank(void **comm, int size, Id id, int rank) {
    char name[40];
    sprintf(name, "rank %d of %d", rank, size);
    return chdir(id.internal) || !fopen(name, "w") || !(*comm = fopen("broadcasts", "r"));
}
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) {
    return 0;
}
int ncclBroadcast(void *from, void *to, size_t size, int type, int root, void *comm, void *stream) {
    size_t sent;
    return !fread(&sent, sizeof sent, 1, comm) || sent != size || !fread(to, size, 1, comm);
}
"""

pytestmark = pytest.mark.usefixtures("resumed_afterwards")


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@pytest.fixture(scope="module")
def started(module_fleet):
    folder = module_fleet.folder
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "nccl.so", "-"]
    subprocess.run(compiler, input=STAND_IN, text=True, check=True)
    module_fleet.model = write_odd_checkpoint(folder / "model")
    paths = [*files_as_gpu.__path__, str(ROOT)]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "NCCL_STAND_IN": str(folder / "nccl.so")}
    module_fleet.add_gateway(environment=environment, packed_layout="0.35")
    return module_fleet.start(workers=2, gateways=0, environment=environment, **FOR_TRAINERS)


@pytest.fixture
def wire():
    """The path of pytest's own folder may be too long for an id."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def write_broadcasts(wire, chunks):
    with (wire / "broadcasts").open("wb") as file:
        for chunk in chunks:
            file.write(torch.tensor([len(chunk)]).numpy().tobytes() + chunk.numpy().tobytes())


@pytest.mark.parametrize(("rendezvous", "seed"), [("store", 1), ("unique id", 2)])
def test_each_worker_joins_at_its_rank_and_takes_the_broadcasts(started, wire, rendezvous, seed):
    weights = new_weights(started, seed)
    write_broadcasts(wire, pack_cut(weights.values(), BUFFER))
    unique_id = bytes(wire).ljust(128, b"\0")
    info = {"rank_offset": 2, "world_size": 4, "packed": True, "packed_buffer_size_bytes": BUFFER}
    if rendezvous == "store":
        store = group.host_store(group.listen(HOST), info["world_size"])
        store.set("broadcast_from/0/0", pickle.dumps(ncclUniqueId.from_buffer_copy(unique_id)))
        info |= {"master_address": HOST, "master_port": store.port}
    else:
        info["nccl_unique_id_b64"] = base64.b64encode(unique_id).decode()

    started.gateway.call("/init_weight_transfer_engine", {"init_info": info})
    assert {path.name for path in wire.glob("rank *")} == {"rank 2 of 4", "rank 3 of 4"}
    started.gateway.call("/start_weight_update")
    started.gateway.call("/update_weights", {"update_info": listing(weights)})
    started.gateway.call("/finish_weight_update", {"weight_version": rendezvous})
    assert_holds(started, weights, rendezvous)
