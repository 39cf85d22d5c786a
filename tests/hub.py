"""A small hub on 127.0.0.1, which serves folders as the branches of repositories."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/models/(\w+/[\w-]+)(?:/(revision|tree|paths-info)/([^/]+).*)?")
_FILE = re.compile(r"/(\w+/[\w-]+)/(resolve)/([^/]+)/(.+)")


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class Hub:
    def __init__(self):
        self.branches = {}  # (repository, branch) -> folder
        self.token = None  # with one, all repositories are private or gated
        self.is_gated = False
        self.statuses = {}  # file -> the HTTP error that it gets
        self.cut_short = set()  # files of which only half arrives
        self.downloaded = set()  # files that were sent whole
        self.requests = 0

    def publish(self, repository, folder, branch="main"):
        self.branches[repository, branch] = folder
        return repository

    def answer(self, request):
        """The status, the headers and the body."""
        self.requests += 1
        path = unquote(urlsplit(request.path).path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return 404, {}, b""
        repository, kind, revision = match.groups()[:3]
        is_allowed = self.token is None or request.headers["Authorization"] == f"Bearer {self.token}"
        if (repository, "main") not in self.branches or not (is_allowed or self.is_gated):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        for (name, branch), folder in self.branches.items():
            commit = _hash(str(folder).encode())
            if name == repository and (revision or "main") in (branch, commit):
                break
        else:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if kind == "resolve":
            if not is_allowed:
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            return self._file(request, match[4], files, {"X-Repo-Commit": commit})
        if kind == "paths-info":
            asked = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())["paths"]
            files = {name: files[name] for name in asked if name in files}
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": _hash(data)} for name, data in files.items()
        ]
        content = listing if kind in ("tree", "paths-info") else {"id": repository, "sha": commit}
        return 200, {}, json.dumps(content).encode()

    def _file(self, request, name, files, headers):
        if name in self.statuses:
            return self.statuses[name], {}, b""
        if name not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        content = files[name]
        headers["ETag"] = _hash(content)
        if request.headers["Range"]:
            first, last = request.headers["Range"].removeprefix("bytes=").split("-")
            return 206, headers, content[int(first) : int(last or len(content)) + 1]
        if request.command == "GET":
            self.downloaded.add(name)
            if name in self.cut_short:
                content = content[: len(content) // 2]
        return 200, headers, content


@contextmanager
def running_hub(monkeypatch, cache):
    """A hub that this process's client talks to, with an empty cache and no login."""
    from huggingface_hub import HfFileSystem, constants, hf_api

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN_PATH": str(cache / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        no_waits = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_waits)  # between its retries
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
