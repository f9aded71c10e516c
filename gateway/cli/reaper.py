"""Leads the process group of a supervisor's children, and kills the group when the supervisor has gone.

A killed supervisor runs no clean-up, but the kernel closes its end of this process's standard input.
Run as a script, so that it imports nothing of ours and stays small.
"""

import os
import shutil
import signal
import sys

if __name__ == "__main__":
    for name in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(name, signal.SIG_IGN)
    sys.stdin.buffer.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
