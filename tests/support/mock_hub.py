"""A local Hugging Face hub with several commits per repository."""

import hashlib
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import datasets
from huggingface_hub import constants

FILE_URL_PATTERN = re.compile(r"/(?:datasets/)?(?P<repository>.+?)/resolve/(?P<revision>\w+)/(?P<name>.+)")
API_URL_PATTERN = re.compile(r"/api/\w+/(?P<repository>.+?)/(?P<endpoint>revision|tree)/(?P<revision>\w+)")


class MockHub:
    def __init__(self):
        self.revisions = defaultdict(dict)  # revisions[repository]["main" or a commit] = (commit, files)
        self.requested_paths = []
        self.is_available = True
        self.denial = None  # the status and headers for any repository that has no commit
        self.environment = {}  # the variables that make a subprocess use this hub

    def push_commit(self, repository, commit, files):
        """Add a commit with `files`, a dict of name to bytes, and move main to it."""
        self.revisions[repository] |= dict.fromkeys([commit, "main"], (commit, files))

    def create_response(self, path):
        """Return the status, headers and body for `path`."""
        self.requested_paths.append(path)
        match = API_URL_PATTERN.fullmatch(path) or FILE_URL_PATTERN.fullmatch(path)
        if not self.is_available or not match:
            return 403, {}, b""  # simulates a firewall; the client would retry a 5xx with backoff
        if self.denial and not self.revisions[match["repository"]]:
            return *self.denial, b""
        if match["revision"] not in self.revisions[match["repository"]]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.revisions[match["repository"]][match["revision"]]
        if match.re is FILE_URL_PATTERN:
            if match["name"] not in files:
                return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
            content = files[match["name"]]
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content
        if match["endpoint"] == "revision":
            return 200, {}, json.dumps({"id": match["repository"], "sha": commit}).encode()
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        return 200, {}, json.dumps(tree).encode()


def start_mock_hub(start_http_server, monkeypatch, tmp_path):
    """Start a hub and make this process use it, with empty caches under `tmp_path`."""
    hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.create_response(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    endpoint = start_http_server(Handler)
    cache_directory = tmp_path / ".cache"  # `datasets` treats hidden directories specially
    hub.environment = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache_directory / "hub")}
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.environment["HF_HUB_CACHE"])
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache_directory / "datasets")
    return hub
