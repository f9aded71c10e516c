"""The `sh` and `python` blocks of every page, in order, against a real `tidegate serve`.

A page runs as one script, after terminal.sh. Python blocks with no `sh` block between them are one
program. Only the ports are changed. The script's folder has tiny models under the names of the
real ones, and a folder goes before a hub id.

A page can say two things to this test, in comments that its readers don't see:

    <!-- not run: needs a GPU -->    before a block
    <!-- prints: some text -->       anywhere

Pages that need only a plain server share one, with its history. So a label such as `v2` must name
the same weights on all of them.
"""

import collections
import contextlib
import itertools
import os
import re
import signal
import sys
from pathlib import Path

import httpx
import pytest

from loadtest.harness.checkpoints import REAL_BASE_MODEL, REAL_MODEL, write_checkpoint
from loadtest.harness.processes import ROOT, Process, free_port
from loadtest.harness.waiting import wait_for
from tests.docs.pages import PAGES, examples_of, promised_output
from tests.helm.programs import program
from tests.support.pooling_models import write_classifier, write_embedder

TERMINAL = Path(__file__).with_name("terminal.sh").read_text()
PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=localhost:)|(?<=--port[ =]))\d+")
STARTS_A_SERVER = re.compile(r"tidegate (?:serve|gateway)[^#\n]*|tidegate-worker|TIDEGATE_\w+=")
PLAIN_SERVE = ("tidegate serve", f"tidegate serve {REAL_MODEL}")
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SPARSE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{ROOT}/.tools/bin:{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1,localhost",
    "TIDEGATE_KV_CACHE_MEMORY": "64MiB",
    "TIDEGATE_DRAIN_DELAY": "0",
}


def script_of(page):
    lines = []
    for language, run in itertools.groupby(examples_of(page), lambda example: example.language):
        code = "".join(example.code for example in run)
        if language == "python":
            code = f"cat >example.py <<'PYTHON'\n{code}PYTHON\npython example.py\n"
        lines.append(code)
    return "".join(lines)


def can_share_a_server(script):
    starts = [start.strip() for start in STARTS_A_SERVER.findall(script)]
    return len(starts) <= 1 and all(start in PLAIN_SERVE for start in starts)


@contextlib.contextmanager
def running(script, folder, port, *, server_is_shared=False):
    for seed, model in enumerate([REAL_MODEL, REAL_BASE_MODEL, LARGER_MODEL]):
        write_checkpoint(folder / model, seed=seed, max_position_embeddings=8192)
    if VISION_MODEL in script:
        from tests.support.vision import save_vision_family  # it imports torch

        save_vision_family(folder / VISION_MODEL, "idefics3")
    if EMBEDDER in script:
        write_embedder(folder / EMBEDDER)
    if RERANKER in script:
        write_classifier(folder / RERANKER)
    if SPARSE_MODEL in script:
        from tests.support.families import LOCAL_EXPERTS, save_family

        save_family(folder / SPARSE_MODEL, "granitemoe", **LOCAL_EXPERTS)
    for name in ("examples", "helm", "loadtest"):
        (folder / name).symlink_to(ROOT / name)
    ports = collections.defaultdict(free_port, {"8000": port})
    script = PORT.sub(lambda written: str(ports[written[0]]), script)
    (folder / "page.sh").write_text(TERMINAL + script)
    environment = ENVIRONMENT | {
        "PORT": str(port),
        "SERVER_IS_SHARED": "yes" if server_is_shared else "",
        "XDG_STATE_HOME": str(folder / "state"),
    }
    command = ["setsid", "env", "--chdir", folder, "bash", "page.sh"]
    shell = Process(command, folder / "page.log", environment)
    try:
        yield shell
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # with what it left in the background
        shell.kill()


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    port = free_port()
    with (
        running("tidegate serve", tmp_path_factory.mktemp("serve"), port) as shell,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        assert shell.popen.wait(120) == 0, shell.output()
        yield http


def as_new(server):
    """Undoes what an earlier page did to the fleet."""
    server.post("/cancel_weight_update").raise_for_status()
    server.post("/wake_up").raise_for_status()
    first_weights = {"model_path": REAL_MODEL, "weight_version": "default"}
    server.post("/update_weights_from_disk", json=first_weights).raise_for_status()
    wait_for(lambda: server.get("/ready").is_success)
    return server


def as_case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.slow]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if examples_of(page)])
def test_the_examples_run_as_written(page, request, tmp_path):
    script = script_of(page)
    assert "0.0.0.0" not in script, "an example that runs must stay on loopback"
    if re.search(r"^helm ", script, re.MULTILINE):
        program("helm")
    shared = can_share_a_server(script)
    port = as_new(request.getfixturevalue("plain_server")).base_url.port if shared else free_port()

    with running(script, tmp_path, port, server_is_shared=shared) as shell:
        assert shell.popen.wait(150) == 0, shell.output()
    for text in promised_output(page):
        assert text in shell.output()
