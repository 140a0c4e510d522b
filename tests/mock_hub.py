"""A Hugging Face hub on loopback, whose repositories are the folders `OWNER/NAME` of a root."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "c0ffee00" * 5
ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, action, file = ROUTE.fullmatch(unquote(urlsplit(self.path).path)).groups()
        repo = self.server.root / name
        files = {str(p.relative_to(repo)): p.read_bytes() for p in repo.rglob("*") if p.is_file()}
        if not files:
            self.reply(b"", 404, "RepoNotFound")
        elif action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
                for path, data in files.items()
            ]
            self.reply(json.dumps([] if file else entries).encode())
        elif action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            self.reply(json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif file not in files:
            self.reply(b"", 404, "EntryNotFound")
        else:
            self.reply(files[file])

    do_HEAD = do_GET

    def reply(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(root):
    """Points this process at it, with an empty cache. Yields what lists the files downloaded."""
    cache = root / "cache"

    def downloaded():
        return {
            str(path.relative_to(snapshot))
            for snapshot in cache.glob("*/snapshots/*")
            for path in snapshot.rglob("*")
            if path.is_file()
        }

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, url = root, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        with pytest.MonkeyPatch.context() as patch:
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            patch.setattr(constants, "ENDPOINT", url)
            patch.setattr(hf_api.api, "endpoint", url)
            # transformers keeps a client of its own, with the endpoint of its first use.
            patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
            patch.setattr(constants, "HF_HUB_CACHE", str(cache))
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
            try:
                yield downloaded
            finally:
                server.shutdown()
