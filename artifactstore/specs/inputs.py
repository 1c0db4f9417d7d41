"""A spec's inputs as folders that an evaluator can read. Each is hashed once, in the background, before it is used."""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from artifactstore.plugin import ModelFiles
from artifactstore.store.links import LinkedArtifact, link_artifact
from artifactstore.store.volume import Volume
from artifactstore.token_table import TABLE_FILE, map_table
from manifests.digest import Digest
from manifests.spec import Model, Tokens


class InputFiles(ExitStack):
    def __init__(self, store: Volume, *, quick: bool = False, headers_only: bool = False) -> None:
        """`quick` lets the hash cache answer, which will do for `prepare` but never for a run.

        `headers_only` spares decoding packed checkpoints, for a caller that is known to read no weights.
        """
        super().__init__()
        self._store, self._quick, self._headers_only = store, quick, headers_only
        self._hasher = self.enter_context(ThreadPoolExecutor(max_workers=1))
        self._linked: dict[Digest, tuple[LinkedArtifact, Future[None]]] = {}
        self._mapped = lru_cache(maxsize=1)(map_table)  # mapping reads every batch's header, so not for each chunk

    def start_hashing(self, artifacts: Iterable[Digest]) -> None:
        for digest in artifacts:
            if digest not in self._linked:
                linked = self.enter_context(link_artifact(self._store, digest))
                self._linked[digest] = linked, self._hasher.submit(self._make_ready, linked)

    def free_copies(self, but: Collection[Digest]) -> None:
        """So that a sweep of packed checkpoints needs room for those of one cell, and not for all."""
        for digest, (linked, hashed) in list(self._linked.items()):
            if digest not in but and linked.has_copies:
                wait([hashed])
                linked.free_copies()
                del self._linked[digest]

    def _make_ready(self, linked: LinkedArtifact) -> None:
        linked.lay_out(headers_only=self._headers_only and linked.artifact.kind == "checkpoint")
        linked.verify(quick=self._quick)

    def folder(self, digest: Digest) -> Path:
        self.start_hashing([digest])
        linked, hashed = self._linked[digest]
        hashed.result()
        return linked.folder

    def table(self, tokens: Tokens) -> pa.Table:
        return self._mapped(self.folder(tokens.artifact) / TABLE_FILE)

    def model_files(self, models: Sequence[Model]) -> list[ModelFiles]:
        return [ModelFiles(model.name, model.weights, *map(self.folder, model.weights.artifacts)) for model in models]

    def require_unchanged(self, artifacts: Iterable[Digest]) -> None:
        for digest in artifacts:
            self.folder(digest)
            self._linked[digest][0].require_unchanged()
