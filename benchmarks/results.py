"""`results` in a store of 10,000 finished specs: with nothing cached, from then on, and after one more result."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from artifactstore import Store
from artifactstore.store.cache import CACHE, let_settle
from benchmarks.harness import ARTSTORE, Line, Timing, timed
from benchmarks.store import fastest
from tests.support.many_results import fill_results

SPECS = 10_000
TARGET = "under 2 s"


def run(work: Path, scale: int) -> Iterator[Line]:
    store, titles = Store(work / ".artstore"), [f"Question {number}" for number in range(SPECS * scale)]
    store.keys.add(store.keys.own().public.openssh, ["runner"])
    fill_results(store, titles)
    let_settle()

    def listing(*options: str) -> Timing:
        timing = timed(ARTSTORE, "results", *options, cwd=work)
        if timing.stdout.count("Question ") != len(titles):
            raise RuntimeError("results left comparisons out")
        return timing

    first = listing("--json")
    yield Line(f"`results --json` on {len(titles):,} specs, with no cache", first, target=TARGET)
    for options in (["--json"], ["--csv"], []):
        again = fastest(listing(*options) for _ in range(3))
        if options == ["--json"] and json.loads(again.stdout) != json.loads(first.stdout):
            raise RuntimeError("the cache changed the listing")
        yield Line(f"`{' '.join(['results', *options])}`, again", again, target=TARGET)
    fill_results(store, ["One more"])
    yield Line("`results`, after one more result", listing(), target=TARGET)
    shutil.rmtree(store.root / CACHE)
    yield Line("`results`, with no cache", listing(), target=TARGET)
