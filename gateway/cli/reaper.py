"""Kills a supervisor's children and removes its folder, once the supervisor has gone.

A killed supervisor runs no clean-up, but the kernel does close its end of this process's standard
input. This process leads the children's process group, so it can then kill them all. It is run as
a script, so that it imports nothing of ours and stays small.
"""

import os
import shutil
import signal
import sys

if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
