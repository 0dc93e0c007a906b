"""A mirror of the Hugging Face Hub on loopback. It serves files by name, and by default lists none."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class Mirror(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home = home  # the clients' HF_HOME
        self.files = {}  # by (model, commit), then by name
        self.main = {}  # each model's newest commit
        self.listings = ()  # the routes under /api/models/NAME that answer: "revision" (the model's info) and "tree"
        self.statuses = {}  # by file name, an error to answer with
        self.outage = None  # an error to answer every request with
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []  # (model, file name)

    def publish(self, model, folder):
        """Makes the folder's files the model's newest commit, and returns that commit."""
        commit = sha1(f"{model}{len(self.files)}".encode()).hexdigest()
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.files[model, commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.main[model] = commit
        return commit

    def python(self, *words, **variables):
        """Runs Python with this mirror as its hub. The hub client reads its variables at import."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.home), "no_proxy": "*"}
        variables = inherited | own | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        return subprocess.run([sys.executable, *map(str, words)], env=variables, capture_output=True, text=True)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        if mirror.outage:
            return self._answer(mirror.outage)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/(?:revision|tree)/([^/?]+))?(\?.*)?", self.path)
        route = "tree" if "/tree/" in self.path else "revision"
        if not (found := file or (route in mirror.listings and listing)):
            return self._answer(404)
        model, revision, name = found.groups()
        commit = mirror.main.get(model) if revision in (None, "main") else revision
        files = mirror.files.get((model, commit), {})
        if files and not file and route == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in files.items()]
            return self._answer(200, json.dumps(tree).encode())
        if files and not file:
            siblings = [{"rfilename": name} for name in files]
            return self._answer(200, json.dumps({"id": model, "sha": commit, "siblings": siblings}).encode())
        if name in mirror.statuses or name not in files:
            return self._answer(mirror.statuses.get(name, 404))
        if self.command == "GET":
            mirror.downloads.append((model, name))
        return self._answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[name]).hexdigest()}"'})

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._answer(self.server.outage or 404)

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_mirror(home):
    with Mirror(home) as mirror:
        Thread(target=mirror.serve_forever, daemon=True).start()
        try:
            yield mirror
        finally:
            mirror.shutdown()
