"""As much of the Hugging Face hub as an upload uses, on loopback. It has Git LFS, and no Xet."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

TOKEN = "hf_stand_in"
REPOSITORY = "lab/policy"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.creation = None  # the request that made the repository
        self.files = {}
        self.large_files = {}  # by their hashes


@contextmanager
def stand_in_hub():
    with StandInHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        if self.headers.get("authorization") != f"Bearer {TOKEN}":
            self._reply({"error": "Invalid credentials"}, 401)
        elif path == "/api/whoami-v2":
            self._reply({"name": "lab"})
        elif hub.creation is None or not path.startswith(f"/api/models/{REPOSITORY}"):
            self._reply({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            self._reply(
                [{"type": "file", "path": name, "size": len(hub.files[name]), "oid": "0"} for name in hub.files]
            )
        else:
            self._reply({"id": REPOSITORY, "sha": "a" * 40})

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self._read_body()
        self._reply({})

    def do_POST(self):
        hub, path, body = self.server, urlparse(self.path).path, self._read_body()
        if path == "/api/repos/create":
            hub.creation = hub.creation or json.loads(body)
            self._reply({"url": f"{hub.url}/{REPOSITORY}"})
        elif path == "/api/validate-yaml":
            self._reply({})
        elif "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            self._reply({"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]})
        elif path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}
            self._reply({"transfer": "basic", "objects": objects})
        elif "/commit/" in path:
            self._commit(map(json.loads, body.splitlines()))
            self._reply({"commitUrl": f"{hub.url}/{REPOSITORY}/commit/{'b' * 40}", "commitOid": "b" * 40})
        else:
            self._reply({"error": "Not found"}, 404)

    def _commit(self, operations):
        hub = self.server
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                hub.files[value["path"]] = hub.large_files[value["oid"]]
            elif kind == "deletedFile":
                del hub.files[value["path"]]

    def _read_body(self):
        return self.rfile.read(int(self.headers["content-length"]))

    def _reply(self, content, status=200, headers=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
