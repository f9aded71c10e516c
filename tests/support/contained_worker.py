"""A worker that reads its host's memory from the folder $HOST_ROOT, in place of /proc and /sys."""

import os
from pathlib import Path

from engine_worker import main
from engine_worker.torch_engine import host_memory


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def limit_container(root, limit, used):
    files = {"sys/fs/cgroup/memory.max": limit, "sys/fs/cgroup/memory.current": used}
    write_files(root, files | {"proc/self/cgroup": "0::/\n"})


if __name__ == "__main__":
    host_memory._ROOT = Path(os.environ["HOST_ROOT"])
    main.main()
