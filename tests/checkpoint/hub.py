"""A stand-in for the Hugging Face Hub, on loopback. It serves each `owner/name` under a folder as a repository."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"
_REQUEST = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.gated, self.downloaded = set(), []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, action, revision, file = _REQUEST.fullmatch(urlsplit(self.path).path).groups()
        folder = self.server.root / name
        if not folder.is_dir():
            return self._refuse(401, "RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self._refuse(404, "RevisionNotFound")
        if action == "tree":
            entries = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": _hash(f)} for f in folder.iterdir()
            ]
            return self._send(200, json.dumps(entries).encode())
        if action != "resolve":
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            return self._send(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        if name in self.server.gated:
            return self._refuse(401, "GatedRepo")
        if self.command == "GET":
            self.server.downloaded.append(file)
        self._send(200, (folder / file).read_bytes(), {"ETag": f'"{_hash(folder / file)}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _refuse(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _hash(file):
    return hashlib.sha1(b"blob %d\0" % file.stat().st_size + file.read_bytes()).hexdigest()
