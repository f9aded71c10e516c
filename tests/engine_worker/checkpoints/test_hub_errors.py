"""What a user is told when the hub refuses, with a hub of our own on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

LOCATE_EACH = """
import json, sys
from engine_worker.checkpoints.files import locate
from engine_worker.checkpoints.tensor import WeightsError
errors = {}
for name in sys.argv[1:]:
    try:
        locate(f"org/{name}", ["config.json"])
    except WeightsError as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""
# By model: the status, the hub's code and words, and the advice that we add.
REFUSALS = {
    "mistyped": (401, None, "Invalid username or password.", "spelling.*HF_TOKEN"),
    "private": (404, "RepoNotFound", "Repository not found", "spelling.*HF_TOKEN"),
    "gated": (401, "GatedRepo", "Access to this model is restricted.", "gated.*HF_TOKEN"),
    "gated-unapproved": (403, "GatedRepo", "Your request awaits a review.", "gated.*HF_TOKEN"),
    "gated-narrow-token": (403, None, "Please enable access in your token.", "HF_TOKEN"),
    "expired": (401, None, "Invalid credentials in Authorization header", "HF_TOKEN"),
    "branch": (404, "RevisionNotFound", "Invalid rev id: main", "--revision"),
}


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files to anyone, and refuses their contents."""

    def do_GET(self):
        name = self.path.partition("org/")[2].partition("/")[0]
        if not name:
            self.reply(404, {})
        elif not name.startswith("gated") or "/resolve/" in self.path:
            status, code, words, _ = REFUSALS[name]
            self.reply(status, {"error": words}, {"X-Error-Code": code, "X-Error-Message": words})
        elif "/tree/" in self.path:
            self.reply(200, [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}])
        else:
            files = [{"rfilename": "config.json"}]
            self.reply(200, {"id": f"org/{name}", "sha": "a" * 40, "siblings": files})

    do_HEAD = do_GET

    def reply(self, status, contents, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(contents).encode())


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        }
        command = [sys.executable, "-c", LOCATE_EACH, *REFUSALS]
        try:
            return json.loads(subprocess.check_output(command, env=environment, timeout=60))
        finally:
            hub.shutdown()


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_has_the_hubs_words_and_what_to_do(errors, name):
    status, _, words, advice = REFUSALS[name]
    assert re.search(f'org/{name}.*{status}, "{words}".*{advice}', errors[name])
