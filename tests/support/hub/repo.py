"""One repo of the loopback Hub: a tree for each commit, and the Hub's rules for what a commit may hold."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from tests.support.hub.wire import RefusedError

LARGEST_IN_GIT = 10 * 2**20
FOLDER_ENTRIES = 10_000
LFS_RULE = " filter=lfs diff=lfs merge=lfs -text\n"


@dataclass
class File:
    size: int
    oid: str
    content: bytes | None = None  # of a file kept in git
    sha256: str | None = None
    xet_hash: str | None = None

    def describe(self, path):
        entry = {"type": "file", "path": path, "size": self.size, "oid": self.oid}
        if self.sha256:
            entry["lfs"] = {"oid": self.sha256, "size": self.size, "pointerSize": 134}
        return entry | ({"xetHash": self.xet_hash} if self.xet_hash else {})


def folders_of(paths):
    folders = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def matches(path, pattern):
    """Enough of git's patterns: one without a slash matches a name at any depth."""
    if "/" in pattern.rstrip("/"):
        return fnmatchcase(path, pattern.replace("**/", "*").lstrip("/"))
    return any(fnmatchcase(name, pattern.rstrip("/")) for name in path.split("/"))


class Repo:
    def __init__(self, *, private=True, xet_v2=False, algorithm="sha1"):
        self.private, self.xet_v2, self.algorithm = private, xet_v2, algorithm
        self.trees = {}  # by commit id, oldest first
        self.lag = 0  # how many more times the head is reported as the commit before it
        rules = "".join(f"*.{suffix}{LFS_RULE}" for suffix in ("arrow", "bin", "parquet", "pt", "safetensors"))
        self.commit({".gitattributes": self.in_git(rules.encode())})

    @property
    def head(self):
        return next(reversed(self.trees))

    @property
    def files(self):
        return self.trees[self.head]

    def git_id(self, content):
        return hashlib.new(self.algorithm, b"blob " + str(len(content)).encode() + b"\0" + content).hexdigest()

    def in_git(self, content):
        return File(len(content), self.git_id(content), content)

    def pointer(self, size, sha256, xet_hash):
        return File(size, self.git_id(f"pointer to {sha256 or xet_hash}".encode()), None, sha256, xet_hash)

    def reported_head(self):
        if self.lag and len(self.trees) > 1:
            self.lag -= 1
            return list(self.trees)[-2]
        return self.head

    def find(self, revision):
        if revision != "main" and revision not in self.trees:
            raise RefusedError(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return self.head if revision == "main" else revision

    def lines_of(self, path):
        return self.files[path].content.decode().splitlines() if path in self.files else []

    def tracked(self, path):
        return any(matches(path, line.split()[0]) for line in self.lines_of(".gitattributes") if "filter=lfs" in line)

    def upload_mode(self, path, size, sample):
        large = size > LARGEST_IN_GIT or b"\0" in sample or self.tracked(path)
        return ("xet" if self.xet_v2 else "lfs") if large else "regular"

    def commit(self, changes):
        """Apply files by path, where None deletes. As on the Hub, an addition overwrites."""
        tree = {path: file for path, file in ((self.files if self.trees else {}) | changes).items() if file}
        crowds = Counter(str(PurePosixPath(path).parent) for path in (*tree, *folders_of(tree)))
        if max(crowds.values(), default=0) > FOLDER_ENTRIES:
            raise RefusedError(400, "Your push was rejected because it contains too many files per directory")
        untracked = [path for path, file in changes.items() if file and file.content is None and not self.tracked(path)]
        if untracked:
            added = "".join(path + LFS_RULE for path in untracked).encode()
            tree[".gitattributes"] = self.in_git(tree[".gitattributes"].content + added)
        commit = self.git_id(f"commit {len(self.trees)} of {id(self)}".encode())
        self.trees[commit] = tree
        return commit
