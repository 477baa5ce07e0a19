"""As much of the Hub as the real client needs to push a model and to fetch it again, on 127.0.0.1."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml
from xxhash import xxh3_64_hexdigest

WRITE_TOKEN, READ_TOKEN = "hf_standInWrite", "hf_standInRead"
USER, ORGANISATION = "tester", "acme"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0
    earlier: dict = field(default_factory=dict)  # the files at other revisions, by commit or branch

    @property
    def sha(self):
        digests = sorted((path, xxh3_64_hexdigest(content)) for path, content in self.files.items())
        return hashlib.sha1(repr(digests).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.data_sets = {}  # as `repos`, but they have no files
        self.refuse = {}  # the name of a handler, and the status to answer with in its place
        self.dropped = set()  # the files whose download breaks off


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append(f"{self.command} {self.path}{' (part)' * ('Range' in self.headers)}")
        for pattern, name in _ROUTES.items():
            if match := re.fullmatch(pattern, self.path.partition("?")[0]):
                if name in self.server.refuse:
                    return self.reply({"error": "Refused on purpose"}, self.server.refuse[name])
                if name in ("create", "preupload", "batch", "commit") and self.token != WRITE_TOKEN:
                    return self.reply({"error": "No right to write"}, 403)
                return getattr(self, name)(*match.groups())
        return self.reply({"error": "No such address"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Content_Length": len(body),
            "Content_Type": "application/json",
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def visible(self, name, is_data_set=False):
        repo = (self.server.data_sets if is_data_set else self.server.repos).get(name)
        if repo and (not repo.private or self.token in (WRITE_TOKEN, READ_TOKEN)):
            return repo
        return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")

    def whoami(self):
        if self.token not in (WRITE_TOKEN, READ_TOKEN):
            return self.reply({"error": "Invalid credentials"}, 401)
        auth = {"accessToken": {"role": "write" if self.token == WRITE_TOKEN else "read"}}
        return self.reply(
            {"name": USER, "orgs": [{"name": ORGANISATION, "roleInOrg": "write"}], "auth": auth}
        )

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private", asked.get("visibility") == "private")
        self.server.repos.setdefault(name, Repo(private))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        self.reply({}, 200 if isinstance(metadata, dict) else 400)

    def info(self, name):
        if repo := self.visible(name):
            siblings = [{"rfilename": file} for file in repo.files]
            self.reply({"id": name, "private": repo.private, "sha": repo.sha, "siblings": siblings})

    def data_set_info(self, name):
        if repo := self.visible(name, is_data_set=True):
            self.reply({"id": name, "private": repo.private})

    def tree(self, name):
        if repo := self.visible(name):
            self.reply(
                [
                    {
                        "type": "file",
                        "path": path,
                        "size": len(content),
                        "oid": hashlib.sha1(content).hexdigest(),
                    }
                    for path, content in repo.files.items()
                ]
            )

    def subtree(self):
        self.reply({"error": "No such folder"}, 404, X_Error_Code="EntryNotFound")

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply({"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]})

    def batch(self, name):
        objects = [
            {**each, "actions": {"upload": {"href": f"{self.server.url}/blobs/{each['oid']}"}}}
            for each in json.loads(self.body)["objects"]
        ]
        self.reply({"transfer": "basic", "objects": objects})

    def upload(self, oid):
        self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        self.reply({})

    def commit(self, name):
        repo = self.server.repos[name]
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif key == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha})

    def resolve(self, name, revision, file):
        if repo := self.visible(name):
            if revision not in ("main", repo.sha, *repo.earlier):
                return self.reply({}, 404, X_Error_Code="RevisionNotFound")
            repo = Repo(repo.private, repo.earlier.get(revision, repo.files))
            if file not in repo.files:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=repo.sha)
            content = repo.files[file]
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(content[int(part[1]) : int(part[2]) + 1], 206)
            if self.command == "GET" and file in self.server.dropped:
                self.close_connection = True
                return self.reply(b"", Content_Length=len(content))
            return self.reply(
                content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=repo.sha
            )


_NAME = "([^/]+/[^/]+)"
_ROUTES = {
    "/api/whoami-v2": "whoami",
    "/api/repos/create": "create",
    "/api/validate-yaml": "validate",
    f"/api/models/{_NAME}(?:/revision/[^/]+)?": "info",
    f"/api/datasets/{_NAME}": "data_set_info",
    f"/api/models/{_NAME}/tree/[^/]+": "tree",
    "/api/models/.+/tree/[^/]+/.+": "subtree",
    f"/api/models/{_NAME}/preupload/main": "preupload",
    f"/api/models/{_NAME}/commit/main": "commit",
    f"/{_NAME}.git/info/lfs/objects/batch": "batch",
    r"/blobs/(\w+)": "upload",
    f"/{_NAME}/resolve/([^/]+)/(.+)": "resolve",
}


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Points the client at a new Hub, in this process and in those that it starts."""
    from huggingface_hub import constants

    hub = Hub()
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first address
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": WRITE_TOKEN}
    for name, value in (environment | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
