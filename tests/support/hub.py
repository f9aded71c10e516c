"""A hub on loopback with one model, whose branch moves each time that it is looked up."""

import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

HANG_UP = "no answer"


@contextlib.contextmanager
def serving_hub(commits, branch=None, refusal=lambda: None):
    """`commits` has a folder for each commit's hash. Gives the hub's URL.

    `branch` yields the commit for each look-up. `refusal` gives a status with which to answer every
    call, or HANG_UP.
    """
    branch = branch or itertools.cycle(commits)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := refusal():
                if status != HANG_UP:
                    self.send_error(status)
                return
            named = re.search("[0-9a-f]{40}", self.path)
            commit = named[0] if named else next(branch)
            files = {path.name: path.read_bytes() for path in commits[commit].iterdir()}
            if "/resolve/" in self.path:
                self.reply(commit, files[unquote(self.path.rpartition("/")[2])])
            elif "/tree/" in self.path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": hash_of(data)}
                    for name, data in files.items()
                ]
                self.reply(commit, json.dumps(entries).encode())
            else:
                siblings = [{"rfilename": name} for name in files]
                model = {"id": "org/model", "sha": commit, "siblings": siblings}
                self.reply(commit, json.dumps(model).encode())

        do_HEAD = do_GET

        def reply(self, commit, data):
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hash_of(data))
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def hash_of(data):
    return hashlib.sha1(data).hexdigest()
