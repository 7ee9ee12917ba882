"""A stand-in for the Hugging Face hub, on loopback. Like the real one, it redirects to a storage host.

with running_hub(monkeypatch) as hub:
    reference = hub.publish(path)  # hf:acme/tiny/NAME
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from homeserve.models.catalog import RECIPES

CHUNK_BYTES = 64 * 1024
PINNED = {recipe.revision for recipe in RECIPES.values()}


class StandInHub:
    def __init__(self):
        self.commits = {}
        """Every state that the hub has been in: files by REPO/NAME. The last is `main`."""
        self.files = {}
        """What storage holds, by address."""
        self.checksums = {}
        self.token = None
        """If set, the repository is gated."""
        self.status = None
        """If set, every request is answered with it."""
        self.refusals = []
        """A status and its headers for each of the next requests."""
        self.storage_refusals = []
        self.honours_ranges = True
        self.drop_after_bytes = None
        """If set, storage hangs up after sending this much of any reply."""
        self.sent_bytes = 0
        self.requests = 0
        self.tokens_seen_by_storage = []

    @property
    def main(self):
        return next(reversed(self.commits), "")

    def publish(self, path, name=None, repo="acme/tiny"):
        """Return the reference. A sparse file of gigabytes may be published: it just gets no checksum."""
        key = f"{repo}/{name or path.name}"
        self.commits[f"{len(self.commits):040x}"] = self.commits.get(self.main, {}) | {key: path}
        small = path.stat().st_size < 64 * 1024**2
        self.checksums[path] = hashlib.sha256(path.read_bytes()).hexdigest() if small else "unhashed"
        self.files[f"blobs{path}"] = path
        return f"hf:{key}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()


class Front(Handler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests += 1
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(?:resolve|revision)/([^/]+)/?(.*)", self.path)
        repo, revision, name = map(unquote, asked.groups())
        commit = hub.main if revision == "main" or revision in PINNED else revision
        files = hub.commits.get(commit, {})
        names = [key.removeprefix(f"{repo}/") for key in files if key.startswith(f"{repo}/")]
        if hub.status or hub.refusals:
            self.reply(*((hub.status,) if hub.status else hub.refusals.pop(0)))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif hub.commits and not files:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif not names:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif not name:
            body = json.dumps({"sha": commit, "siblings": [{"rfilename": name} for name in names]}).encode()
            self.reply(200, {"Content-Length": len(body)})
            self.wfile.write(body)
        elif path := files.get(f"{repo}/{name}"):
            linked = {"X-Linked-Size": path.stat().st_size, "X-Linked-ETag": f'"{hub.checksums[path]}"'}
            location = f"{hub.storage_url}/blobs{quote(str(path))}"
            self.reply(302, linked | {"X-Repo-Commit": commit, "Location": location})
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})


class Storage(Handler):
    def do_GET(self):
        hub = self.server.hub
        hub.tokens_seen_by_storage += self.headers.get_all("Authorization", [])
        if hub.storage_refusals:
            self.reply(*hub.storage_refusals.pop(0))
            return
        path = hub.files[unquote(self.path[1:])]
        size_bytes = path.stat().st_size
        asked = hub.honours_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size_bytes)) if asked else (0, size_bytes)
        headers = {"Content-Length": end - start, "ETag": f'"{"0" * 64}"'}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size_bytes}"
        self.reply(206 if asked else 200, headers)
        if self.command == "HEAD":
            return
        if hub.drop_after_bytes is not None:
            end = min(end, start + hub.drop_after_bytes)
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            while chunk := file.read(min(CHUNK_BYTES, end - file.tell())):
                hub.sent_bytes += len(chunk)
                self.wfile.write(chunk)


@contextmanager
def serving(handler, **attributes):
    """Serve on a free loopback port, and yield the URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running_hub(monkeypatch):
    hub = StandInHub()
    with serving(Front, hub=hub) as hub.url, serving(Storage, hub=hub) as hub.storage_url:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_not_the_users_own")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub
