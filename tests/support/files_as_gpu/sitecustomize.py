"""On a worker's PYTHONPATH, this has its receiving child take a CUDA handle for a file's path.

With NCCL_STAND_IN, the child also loads that library in place of NCCL.
On a gateway's, it has the gateway take the workers for ones on CUDA.
"""

import os
import sys

if "gateway.cli.main" in sys.orig_argv:
    from gateway.api.control.service import ControlService

    ControlService.broadcast_backend = lambda self: "nccl"

if "engine_worker.updates.receiver" in sys.orig_argv:
    from engine_worker.updates.receiver import nccl
    from tidegate.transfer import memory
    from tidegate.transfer.handles import FileHandle

    open_memory = memory.open_memory

    def open_as_file(handle, device):
        return open_memory(FileHandle(bytes.fromhex(handle.allocation).decode()), device)

    memory.gpu_id = lambda device: "our-gpu"
    memory.open_memory = open_as_file
    nccl._LIBRARY = os.environ.get("NCCL_STAND_IN", nccl._LIBRARY)
