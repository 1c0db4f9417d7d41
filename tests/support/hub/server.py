"""A stand-in for the Hugging Face Hub on the loopback interface, for the unmodified client with Xet on or off.

It keeps the Hub's weak spots: a declared SHA-256 is taken on trust, an addition overwrites, and ignored files are
dropped without an error.
"""

import base64
import hashlib
import json
import re
import threading
import time
from collections import Counter, defaultdict
from urllib.parse import parse_qs, unquote

from tests.support.hub.repo import LARGEST_IN_GIT, Repo, folders_of, matches
from tests.support.hub.wire import RefusedError, Reply, Server, as_json, ranged
from tests.support.hub.xet import XetStorage, flipped

TOKEN = "hf_dummy_token_for_the_loopback_hub"
PAGE = 1_000
PART_SIZE = 2**20

API = r"/api/(?:models/|(?=datasets/))(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
REPO = r"/(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
REVISION = r"(?P<revision>[^/]+)"
ROUTES = {
    "create": "POST /api/repos/create",
    "validate": "POST /api/validate-yaml",
    "head": f"GET {API}(?:/revision/{REVISION})?",
    "preupload": f"POST {API}/preupload/{REVISION}",
    "commit": f"POST {API}/commit/{REVISION}",
    "paths_info": f"POST {API}/paths-info/{REVISION}",
    "tree": f"GET {API}/tree/{REVISION}(?:/(?P<folder>.+))?",
    "xet_token": f"GET {API}/xet-(?:read|write)-token/{REVISION}",
    "resolve": f"(?:GET|HEAD) {REPO}/resolve/{REVISION}/(?P<path>.+)",
    "lfs_batch": f"POST {REPO}\\.git/info/lfs/objects/batch",
    "lfs_verify": "POST /lfs/verify",
    "lfs_put": r"PUT /lfs/(?P<oid>\w+)(?:/(?P<part>\d+))?",
    "lfs_complete": r"POST /lfs/(?P<oid>\w+)",
    "download": r"(?:GET|HEAD) /large/(?P<key>\w+)",
    "put_xorb": r"POST /v1/xorbs/default/(?P<xorb>\w+)",
    "put_shard": "POST /v1/shards",
    "reconstruction": r"GET /v1/reconstructions/(?P<file>\w+)",
    "get_xorb": r"GET /xorb/(?P<xorb>\w+)",
}
UPLOADS = ("preupload", "commit", "lfs_batch", "lfs_put", "put_xorb", "put_shard")


class Hub:
    def __init__(self):
        self._server = Server(self._answer)
        self._lock = threading.RLock()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        # Clients treat a redirect within one host differently, so large files are served under another name.
        self._files_url = f"http://localhost:{self._server.server_port}"
        self.reset()

    def reset(self):
        self.repos, self.objects, self._parts = {}, {}, defaultdict(dict)
        self.xet = XetStorage(self._files_url)
        self.calls = Counter()
        self._faults = defaultdict(list)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def environment(self, home, *, xet):
        """What a process needs, before it imports the client, to speak to this server and no other."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_XET_CACHE": str(home / "xet"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1,localhost",
        }

    def inject(self, route, *faults):
        """Give the route's next requests to these, one each. A fault gets the usual handling to call, or not."""
        self._faults[route] += faults

    def write(self, name, files):
        """Commit as somebody else would, making the repo if need be. None deletes a path."""
        with self._lock:
            repo = self.repos.setdefault(name, Repo())
            return repo.commit({path: self._stored(repo, path, content) for path, content in files.items()})

    def _stored(self, repo, path, content):
        if content is None:
            return None
        if not content or repo.upload_mode(path, len(content), content[:512]) == "regular":
            return repo.in_git(content)
        sha256 = hashlib.sha256(content).hexdigest()
        self.objects[sha256] = content
        return repo.pointer(len(content), sha256, None)

    def read(self, name, path):
        file = self.repos[name].files[path]
        return file.content if file.content is not None else self._large(file.xet_hash or file.sha256)

    def corrupt(self, name, path):
        """Change a stored byte, and leave every hash as it was."""
        file = self.repos[name].files[path]
        if file.xet_hash:
            self.xet.corrupt(file.xet_hash)
        elif file.sha256:
            self.objects[file.sha256] = flipped(self.objects[file.sha256])
        else:
            file.content = flipped(file.content)

    def _answer(self, request):
        for route, pattern in ROUTES.items():
            if found := re.fullmatch(pattern, f"{request.method} {request.path}"):
                arguments = {name: unquote(value) for name, value in found.groupdict().items() if value}
                with self._lock:
                    self.calls[route] += 1
                    fault = self._faults[route].pop(0) if self._faults[route] else lambda handle: handle()
                return fault(lambda route=route, arguments=arguments: self._handle(route, request, arguments))
        return as_json({"error": "No such route"}, 404)

    def _handle(self, route, request, arguments):
        with self._lock:
            try:
                if "repo" in arguments:
                    arguments["repo"] = self._visible(request, arguments["repo"])
                return (getattr(self, f"_{route}", None) or getattr(self.xet, route))(request, **arguments)
            except RefusedError as refusal:
                return refusal.reply

    def _visible(self, request, name):
        signed_in = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if name not in self.repos or (self.repos[name].private and not signed_in):
            raise RefusedError(404 if signed_in else 401, "Repository not found", "RepoNotFound")
        return self.repos[name]

    def _create(self, request):
        asked = request.json
        name = f"{'datasets/' if asked.get('type') == 'dataset' else ''}{asked['organization']}/{asked['name']}"
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise RefusedError(401, "Invalid username or password.")
        if name in self.repos:
            return as_json({"error": "You already created this repo", "url": f"{self.url}/{name}"}, 409)
        self.repos[name] = Repo(private=asked.get("visibility") == "private")
        return as_json({"url": f"{self.url}/{name}"})

    def _validate(self, request):
        if re.search(r"base_model: */", request.json["content"]):
            return as_json({"errors": [{"message": '"base_model" is not a model id'}]}, 400)
        return as_json({})

    def _head(self, request, repo, revision="main"):
        commit = repo.reported_head() if revision == "main" else repo.find(revision)
        return as_json({"id": "a/repo", "sha": commit, "private": repo.private})

    def _preupload(self, request, repo, revision):
        asked, answers = request.json, []
        ignored = asked["gitIgnore"].splitlines() if "gitIgnore" in asked else repo.lines_of(".gitignore")
        for file in asked["files"]:
            path = file["path"]
            mode = repo.upload_mode(path, file["size"], base64.b64decode(file["sample"]))
            answer = {"path": path, "uploadMode": mode, "shouldIgnore": any(matches(path, rule) for rule in ignored)}
            if there := repo.trees[repo.find(revision)].get(path):
                answer |= {"oid": there.sha256 or there.oid, "xetHash": there.xet_hash}
            answers.append(answer)
        return as_json({"files": answers})

    def _commit(self, request, repo, revision):
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.find(revision):
            raise RefusedError(412, "A commit has happened since. Please refresh and try again.")
        commit = repo.commit({line["value"]["path"]: self._added(repo, **line) for line in lines})
        return as_json({"commitUrl": f"{self.url}/a/repo/commit/{commit}", "commitOid": commit})

    def _added(self, repo, key, value):
        if key == "deletedFile":
            return None
        if key == "file":
            content = base64.b64decode(value["content"])
            if len(content) > LARGEST_IN_GIT:
                raise RefusedError(400, "Your push was rejected because it contains files larger than 10 MiB")
            return repo.in_git(content)
        sha256 = value["oid"] if value["algo"] == "sha256" else None
        xet_hash = self.xet.by_sha256.get(sha256) if sha256 else value["oid"]
        if sha256 not in self.objects and xet_hash not in self.xet.files:
            raise RefusedError(400, "Your push was rejected because an LFS pointer pointed to a missing file")
        return repo.pointer(value["size"], sha256, xet_hash)

    def _paths_info(self, request, repo, revision):
        paths = parse_qs(request.body.decode())["paths"]
        if len(paths) > PAGE:
            raise RefusedError(413, "too many parameters")
        tree = repo.trees[repo.find(revision)]
        return as_json(_entries(tree, folders_of(tree), paths))

    def _tree(self, request, repo, revision, folder=""):
        tree = repo.trees[repo.find(revision)]
        folders, prefix = folders_of(tree), f"{folder}/" if folder else ""
        if folder and folder not in folders:
            raise RefusedError(404, f"{folder} does not exist", "EntryNotFound")
        recursive = request.query.get("recursive", [""])[0].lower() == "true"
        below = [path for path in sorted([*tree, *folders]) if path.startswith(prefix)]
        paths = [path for path in below if recursive or "/" not in path.removeprefix(prefix)]
        start = int(request.query.get("cursor", [0])[0])
        link = f'<{self.url}{request.path}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(paths) else {}
        return as_json(_entries(tree, folders, paths[start : start + PAGE]), headers=more)

    def _xet_token(self, request, repo, revision):
        token = {"casUrl": self.url, "accessToken": "xet-token", "exp": int(time.time()) + 3_600}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return as_json(token, headers=dict(zip(names, token.values(), strict=True)))

    def _resolve(self, request, repo, revision, path):
        headers = {"X-Repo-Commit": repo.find(revision)}
        if not (file := repo.trees[repo.find(revision)].get(path)):
            return as_json({"error": "Entry not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if file.content is not None:
            return ranged(request, file.content, headers | {"ETag": f'"{file.oid}"'})
        headers["Location"] = f"{self._files_url}/large/{file.xet_hash or file.sha256}"
        headers |= {"X-Linked-Etag": f'"{file.sha256 or file.xet_hash}"', "X-Linked-Size": file.size}
        if file.xet_hash:
            name = next(name for name, each in self.repos.items() if each is repo)
            api = f"{self.url}/api/{'' if name.startswith('datasets/') else 'models/'}{name}"
            headers |= {"X-Xet-Hash": file.xet_hash, "X-Xet-Refresh-Route": f"{api}/xet-read-token/{revision}"}
        return Reply(status=302, headers=headers)

    def _download(self, request, key):
        return ranged(request, self._large(key))

    def _large(self, key):
        return self.objects[key] if key in self.objects else self.xet.content(key)

    def _lfs_batch(self, request, repo):
        if repo.xet_v2:
            raise RefusedError(400, "This repo takes large files only through Xet")
        objects = request.json["objects"]
        for wanted in objects:
            if wanted["oid"] not in self.objects and wanted["oid"] not in self.xet.by_sha256:
                upload = {"href": f"{self._files_url}/lfs/{wanted['oid']}"}
                if (parts := -(-wanted["size"] // PART_SIZE)) > 1:
                    urls = {str(part): f"{upload['href']}/{part}" for part in range(1, parts + 1)}
                    upload["header"] = {"chunk_size": str(PART_SIZE)} | urls
                wanted["actions"] = {"upload": upload, "verify": {"href": f"{self.url}/lfs/verify"}}
        return as_json({"objects": objects})

    def _lfs_put(self, request, oid, part=None):
        if part:
            self._parts[oid][int(part)] = request.body
        else:
            self.objects[oid] = request.body
        return Reply(headers={"ETag": f'"{part}"'})

    def _lfs_complete(self, request, oid):
        self.objects[oid] = b"".join(self._parts[oid][part["partNumber"]] for part in request.json["parts"])
        return as_json({})

    def _lfs_verify(self, request):
        if len(self.objects.get(request.json["oid"], b"")) != request.json["size"]:
            raise RefusedError(404, "The object is not stored in full")
        return as_json({})


def _entries(tree, folders, paths):
    return [
        tree[path].describe(path) if path in tree else {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
        for path in paths
        if path in tree or path in folders
    ]
