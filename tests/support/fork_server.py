"""Starts the tests' gateways, workers and trainers by forking a process that has their imports.

Importing takes most of a second for a gateway, and several with torch and transformers, which is
more than most tests take otherwise. A fork is a real process that runs its module from the top.
Its own children, and all other programs, start in the usual way.
"""

import atexit
import contextlib
import fcntl
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

# What a server imports, for each kind of program.
_CONFIGS = ("transformers.models.llama.configuration_llama", "transformers.tokenization_utils_base")
_GATEWAY = ("gateway.cli.main",)
_WORKER_WITHOUT_TORCH = ("engine_worker.main", *_CONFIGS)
_TRAINER = ("torch", "transformers.models.llama.modeling_llama", *_CONFIGS)
_ENGINE = ("engine_worker.torch_engine.engine", "engine_worker.torch_engine.compiled.kernels")
_TORCH_WORKER = ("engine_worker.main", *_TRAINER, *_ENGINE)
# Python or a library reads variables that begin so while it is imported. Programs share a server
# only if they agree on those.
_READ_AT_IMPORT = ("PYTHON", "LD_", "HF_", "TRANSFORMERS_", "PROMETHEUS_")
_READ_AT_IMPORT += ("TORCH", "TRITON_", "CUDA_", "NCCL_", "OMP_", "MKL_", "NUMBA_")
# A fork can't use CUDA if its parent has, and an import may do that.
_HAS_GPU = Path("/dev/nvidiactl").exists()


def popen(command, *, stdout, stderr, env, pass_fds):
    """Takes the place of `subprocess.Popen` in `Process`."""
    command = list(map(str, command))
    imports = _imports_of(command)
    if not imports or _has_start_up_hook(env):
        return subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env, pass_fds=pass_fds)
    early = {name: value for name, value in env.items() if name.startswith(_READ_AT_IMPORT)}
    server = _server_for(imports, frozenset(early.items()), os.getcwd())
    descriptors = {1: stdout.fileno(), 2: stderr.fileno()} | {each: each for each in pass_fds}
    return server.fork(command[2:], env, descriptors)


def _imports_of(command):
    if command[:2] != [sys.executable, "-m"]:
        return ()
    module = command[2]
    is_worker = module == "engine_worker.main" or module.endswith("_worker")
    if module == "gateway.cli.main":
        return _GATEWAY
    if is_worker and {"--engine=simulated", "--engine=vllm"} & set(command):
        return _WORKER_WITHOUT_TORCH
    if _HAS_GPU:
        return ()
    if is_worker:
        return _TORCH_WORKER
    return _TRAINER if module.endswith("_trainer") else ()


def _has_start_up_hook(environment):
    """It is meant to run in the program itself."""
    folders = filter(None, environment["PYTHONPATH"].split(os.pathsep))
    return any(Path(folder, "sitecustomize.py").exists() for folder in folders)


@functools.lru_cache(maxsize=8)
def _server_for(imports, variables, folder):
    return _Server(imports, os.environ | dict(variables), folder)


class _Server:
    """Its process ends when this object or the tests' process does. Its forks go on."""

    def __init__(self, imports, environment, folder):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # By its path, since the environment may lead to a release that lacks this file.
        command = [sys.executable, "-P", __file__, str(theirs.fileno()), *imports]
        # A file, as its forks will have: the logs choose at import how to write to stderr.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=self._errors,
                env=environment,
                cwd=folder,
                pass_fds=[theirs.fileno()],
            )
        threading.Thread(target=process.wait, daemon=True).start()
        weakref.finalize(self, self._requests.close)

    def fork(self, arguments, environment, descriptors):
        """`arguments` follow `python -m`. `descriptors` are ours, by their numbers in the fork."""
        reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([arguments, environment, list(descriptors)]).encode()
        with theirs:
            socket.send_fds(self._requests, [request], [theirs.fileno(), *descriptors.values()])
        pid = reports.recv(32)
        # Whatever an import has printed would have been in the program's own log.
        errors = os.pread(self._errors.fileno(), 1 << 16, 0)
        os.write(descriptors[2], errors)
        assert pid, errors.decode()
        return _Fork(arguments, int(pid), reports)


class _Fork:
    """What the tests use of a `Popen`. `reports` gives the exit status."""

    def __init__(self, arguments, pid, reports):
        self.args = arguments
        self.pid = pid
        self.returncode = None
        self._reports = reports
        weakref.finalize(self, reports.close)

    def wait(self, timeout=None):
        poller = select.poll()
        poller.register(self._reports, select.POLLIN)
        if not poller.poll(None if timeout is None else timeout * 1000):
            raise subprocess.TimeoutExpired(self.args, timeout)
        # The status stays in the socket, for whoever asks next.
        self.returncode = int(self._reports.recv(32, socket.MSG_PEEK))
        return self.returncode

    def poll(self):
        try:
            return self.wait(0)
        except subprocess.TimeoutExpired:
            return None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(requests):
    """Returns only in a fork, with its arguments."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 17, 32)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            _fork_and_watch(reports=descriptors[0])
            arguments, environment, numbers = json.loads(request)
            os.environ.clear()
            os.environ.update(environment)
            _renumber(descriptors[1:], numbers)
            return arguments
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # the watchers whose forks have ended
                pass


def _fork_and_watch(reports):
    """Only a parent can learn an exit status, so this process stays to report its fork's."""
    pid = os.fork()
    if pid == 0:
        os.close(reports)
        return
    try:
        # A copy of a listening socket would keep its port open after the fork has closed it.
        os.closerange(3, reports)
        os.closerange(reports + 1, 1024)
        os.write(reports, b"%d" % pid)
        _, status = os.waitpid(pid, 0)
        os.write(reports, b"%d" % os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def _renumber(descriptors, numbers):
    """One descriptor may have the number that another is to get, so all move out of the way."""
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def _preload(imports):
    gc.disable()  # imports leave little garbage, and the search takes a third of their time
    # A release from the git history may lack one of our modules. Its forks import what they need.
    with contextlib.suppress(ModuleNotFoundError):
        if imports == _WORKER_WITHOUT_TORCH:
            importlib.import_module("engine_worker.main")
            importlib.import_module("engine_worker.checkpoints.library").hide_torch()
        for name in imports:
            importlib.import_module(name)
    # Or each fork's first collection would touch, and so copy, every object.
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or an extension would report its objects as leaked


def _main(requests, *imports):
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, os.getcwd())  # as `python -m` does
    _preload(imports)
    sys.argv = _serve(socket.socket(fileno=int(requests)))
    sys.modules.pop(sys.argv[0], None)  # or runpy would warn
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
