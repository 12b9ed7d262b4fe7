"""A hub on loopback, which speaks as much of the protocol as huggingface_hub needs."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

NAME = "acme/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.failure = None  # a status with which it answers everything

    def push(self, folder, branch="main"):
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        commit = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return commit

    def downloads(self):
        return {
            path.split("/", 5)[5]
            for method, path in self.requests
            if method == "GET" and "/resolve/" in path
        }

    def answer(self, path):
        """The status, the headers and the body."""
        if self.failure:
            return self.failure, {}, b""
        _, name, rest = path.partition(f"/{NAME}")
        if not name:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, file = [*rest.split("/", 3)[1:], "", "", ""][:3]
        if (commit := self.branches.get(revision or "main", revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if kind == "resolve" and file not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if kind == "resolve":
            return 200, headers | {"ETag": hashlib.sha256(files[file]).hexdigest()}, files[file]
        tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        record = tree if kind == "tree" else {"id": NAME, "sha": commit}
        return 200, {}, json.dumps(record).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, path := urlsplit(self.path).path))
        status, headers, body = self.server.answer(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass
