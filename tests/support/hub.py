"""A Hugging Face hub on loopback, with one repository, that can be made to misbehave."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "org/model"
PAGE_ENTRIES = 4


def is_large(path):
    return path.endswith((".safetensors", ".gguf"))


def digest(path, content):
    if is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Hub:
    """As on the real hub, large files are redirected to a second server, the store."""

    def __init__(self):
        self.files = {}
        self.token = None  # required by the hub, if set
        self.served = {}  # content to send in place of a file's own
        self.cuts = []  # the next downloads from the store break off after so many bytes
        self.store_status = None  # the store's answer once the cuts are used up
        self.honours_ranges = True
        self.downloads = []  # (path, first byte)
        self.authorizations = {"hub": set(), "store": set()}
        self._servers = {role: self._start(role) for role in ("hub", "store")}

    def _start(self, role):
        handler = type("Handler", (_Handler,), {"hub": self, "role": role})
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for server in self._servers.values():
            server.shutdown()
            server.server_close()

    def url(self, role="hub"):
        return f"http://127.0.0.1:{self._servers[role].server_port}"

    @property
    def commit(self):
        listing = sorted((path, digest(path, content)) for path, content in self.files.items())
        return hashlib.sha1(repr(listing).encode()).hexdigest()

    def entries(self):
        yield {"type": "directory", "oid": "0" * 40, "size": 0, "path": "folder"}
        for path, content in self.files.items():
            blob = {"oid": digest(path, content), "size": len(content)}
            large = {"oid": "1" * 40, "lfs": blob | {"pointerSize": 134}} if is_large(path) else {}
            yield {"type": "file", "path": path} | blob | large


class _Handler(BaseHTTPRequestHandler):
    hub: Hub
    role: str

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        hub, url = self.hub, urlsplit(self.path)
        path = unquote(url.path)
        hub.authorizations[self.role].add(self.headers["Authorization"])
        if self.role == "store":
            self.send_from_store(path[1:])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/tree/{hub.commit}":
            self.send_page(int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif path.startswith(f"/{REPOSITORY}/resolve/"):
            self.resolve(path.split("/", 5)[5])
        else:
            self.reply(404)

    do_HEAD = do_GET

    def send_page(self, start):
        entries, end = list(self.hub.entries()), start + PAGE_ENTRIES
        # A mirror's links name the host that it mirrors.
        link = f'<{self.hub.url("store")}/tree?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), headers)

    def resolve(self, path):
        hub = self.hub
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{digest(path, hub.files[path])}"'}
        if is_large(path) and self.command == "GET":
            self.reply(302, b"moved", {"Location": f"{hub.url('store')}/{quote(path)}"})
        else:
            self.send_file(path, headers)

    def send_from_store(self, path):
        if self.hub.cuts:
            self.send_file(path, {}, self.hub.cuts.pop(0))
        elif self.hub.store_status:
            self.reply(self.hub.store_status, b"an error page")
        else:
            self.send_file(path, {})

    def send_file(self, path, headers, cut=None):
        content = self.hub.served.get(path, self.hub.files[path])
        start = 0
        if self.headers["Range"] and self.hub.honours_ranges:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if self.command == "GET":
            self.hub.downloads.append((path, start))
        self.reply(206 if start else 200, content[start:], headers, cut)
