"""A hub on loopback that takes uploads. It knows one user, and asks for no file to go through LFS."""

import json
import os
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest.mock import patch

from huggingface_hub import constants

TOKEN = "hf_test_token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.visibility = {}  # by repository
        self.commits = []  # (repository, files by name)
        self.commit_status = 200


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(401)
        match self.path.split("/")[2:]:
            case ["repos", "create"]:
                asked = json.loads(body)
                repository = f"{asked['organization'] or 'user'}/{asked['name']}"
                hub.visibility.setdefault(repository, asked.get("visibility"))
                return self._answer(200, url=f"{hub.url}/{repository}")
            case ["validate-yaml"]:
                return self._answer(200)
            case ["models", _, _, "preupload", _]:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return self._answer(200, files=[{"path": file["path"], **modes} for file in json.loads(body)["files"]])
            case ["models", owner, name, "commit", _]:
                added = [part["value"] for part in map(json.loads, body.splitlines()) if part["key"] == "file"]
                files = {file["path"]: b64decode(file["content"]) for file in added}
                if hub.commit_status == 200:
                    hub.commits.append((f"{owner}/{name}", files))
                return self._answer(hub.commit_status, commitUrl=f"{hub.url}/{owner}/{name}/commit/0", commitOid="0")
        return self._answer(404)

    def do_GET(self):
        self._answer(404)

    def _answer(self, status, **values):
        body = json.dumps(values).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub():
    with Hub() as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def using_hub(url, token=TOKEN):
    """Point this process at the hub. Its client has read HF_ENDPOINT and the token file's path at import."""
    with (
        patch.dict(os.environ, HF_ENDPOINT=url, HF_TOKEN=token, HUGGING_FACE_HUB_TOKEN="", no_proxy="*"),
        patch.multiple(constants, ENDPOINT=url, HF_TOKEN_PATH=os.devnull, HF_HUB_OFFLINE=False),
    ):
        yield
