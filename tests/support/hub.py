"""A stand-in for the Hugging Face hub on loopback, with a second port as its content network."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def checksum(name, data):
    if name.endswith(".json"):
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    return hashlib.sha256(data).hexdigest()


class Hub:
    def __init__(self):
        self.repos = {}  # {repo: {file: bytes}}
        self.gated = set()  # these want the token "sesame"
        self.xet = set()  # these describe their files as Xet does, and serve them by HTTP too
        self.moved = {}  # {old name: new name}
        self.mishaps = []  # for the next transfers; see `Handler.transfer`
        self.transfers = []  # the Range of each
        self.requests = 0
        self.leaked_token = False
        self.stalled, self.closing = threading.Event(), threading.Event()

    def commit(self, repo):
        files = sorted((name, checksum(name, data)) for name, data in self.repos[repo].items())
        return hashlib.sha1(repr(files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path.partition("?")[0])
        hub.requests += 1
        route = re.fullmatch(r"(/api/models|/cdn)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        if route and route[2] in hub.moved:
            return self.answer(307, {"Location": self.path.replace(route[2], hub.moved[route[2]])})
        if not route or route[2] not in hub.repos:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        kind, repo, name = route.groups()
        if kind == "/api/models":
            siblings = [{"rfilename": name} for name in hub.repos[repo]]
            listing = {"id": repo, "sha": hub.commit(repo), "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        data, token = hub.repos[repo][name], self.headers["Authorization"]
        if kind == "/cdn":
            hub.leaked_token |= token is not None
            return self.transfer(hub, data)
        if repo in hub.gated and token != "Bearer sesame":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        headers = {
            "X-Repo-Commit": hub.commit(repo),
            "X-Linked-Etag": f'"{checksum(name, data)}"',
            "X-Linked-Size": len(data),
        }
        if repo in hub.xet:
            headers["X-Xet-Hash"] = hashlib.sha256(b"xet" + data).hexdigest()
            headers["Link"] = f'<{hub.url}/api/models/{repo}/xet-read-token/main>; rel="xet-auth"'
            if "xet-fileinfo" in self.headers.get("Accept", ""):
                return self.answer(200, headers, b"{}")
        return self.answer(302, headers | {"Location": f"{hub.cdn}/cdn{self.path}"})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:sent])

    def transfer(self, hub, data):
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        hub.transfers.append((first, last))
        headers, part = (
            {"Content-Range": f"bytes {first}-{last}/{len(data)}"},
            data[first : last + 1],
        )
        match hub.mishaps.pop(0) if hub.mishaps else None:
            case "408" | "503" as status:
                self.answer(int(status), {})
            case ("limit", seconds):
                self.answer(429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})
            case "whole":
                self.answer(200, {}, data)
            case "flip":
                self.answer(206, headers, bytes([part[0] ^ 1]) + part[1:])
            case ("cut", sent):
                self.answer(206, headers, part, sent)
            case ("stall", sent):
                self.answer(206, headers, part, sent)
                hub.stalled.set()
                hub.closing.wait()
            case _:
                self.answer(206, headers, part)


@contextmanager
def listening(hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            hub.closing.set()
            server.shutdown()


@contextmanager
def stand_in_hub():
    hub = Hub()
    with listening(hub) as hub.url, listening(hub) as hub.cdn:
        yield hub
