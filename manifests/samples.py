"""The records of sampling: what `generate` writes, and what a slice that is made from its result carries."""

from typing import Any, Literal

import msgspec

from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError

SAMPLES_FILE = "samples.jsonl"
SKIPPED_FILE = "skipped.jsonl"
ORIGIN = "_origin"  # the column in which a row keeps its `Origin`


class Parent(msgspec.Struct, frozen=True):
    """A sample, as a later one names it."""

    id: str
    sample: int
    round: int
    digest: Digest  # of the weights and tokens too, so that no other sample with these numbers passes for it


class Slot(msgspec.Struct, frozen=True, kw_only=True):
    """A sample that was asked for."""

    model: str = ""
    slice: str = ""
    row: int  # of the prompt, in the slice
    id: str
    sample: int
    round: int
    group: str | None
    parent: Parent | None


class Skip(Slot, frozen=True, kw_only=True):
    """A line of `skipped.jsonl`."""

    reason: str


class Marked(msgspec.Struct, frozen=True):
    answer: str | None  # what `extract` finds in the sample
    gold: str  # and in the row's `gold`
    correct: bool


class Sample(Slot, frozen=True, kw_only=True):
    """A line of `samples.jsonl`."""

    text: str | None  # up to the stop token or string; None from a model that has no tokenizer
    finish_reason: Literal["stop", "length"]
    seed: int
    max_new_tokens: int
    cap: int  # the one that really applied
    context_clipped: bool
    trajectory_clipped: bool
    trajectory_tokens: int  # drawn for this sample and all its ancestors
    columns: dict[str, Any]
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # under the distribution that each token was drawn from
    model_logprobs: tuple[float, ...]  # at temperature 1, over the whole vocabulary
    marked: Marked | msgspec.UnsetType = msgspec.UNSET  # only with `extract`

    def as_parent(self, author: Digest) -> Parent:
        content = [author, self.id, self.sample, self.round, self.parent, self.prompt_ids, self.completion_ids]
        return Parent(self.id, self.sample, self.round, digest_of(msgspec.json.encode(content)))


class Origin(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    """Of a row that was made from a sample. It holds no model's name, since it goes into the chunks' keys."""

    only_for: Digest | None  # the fingerprint of the only weights that read the row


class Answer(Origin, frozen=True):
    """The row is a sample's own ids."""

    vocabulary: Digest
    digest: Digest | None  # that the sample has as a parent; None if it was skipped
    parent: Digest | None
    among: int  # the rows that the result gave for its model, so that it shows when a filter took some out


class Retry(Origin, frozen=True):
    """The row asks again, after a sample that failed."""

    parent: Parent
    spent: int  # the parent's `trajectory_tokens`
    first: dict[str, Any]  # the content of the row in round 0
    skip: str | None  # why nothing is to be drawn


def origin_of(columns: dict[str, Any]) -> Answer | Retry | None:
    try:
        origin: Answer | Retry | None = msgspec.convert(columns.get(ORIGIN), Answer | Retry | None)
    except msgspec.ValidationError:
        raise BadInputError(f"The column `{ORIGIN}` is artstore's own", hint="Rename it, or do not keep it.") from None
    return origin
