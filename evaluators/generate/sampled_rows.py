"""A result as the source of a slice: its answers, or with a `template` the next correction round.

Answers are given by their token ids, and never tokenised again. A correction round has a row for every sample that
failed, which asks again or says why it does not.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from artifactstore.plugin import ResultSource
from artifactstore.slices.prompts import Template, prompt_variable, with_prompt
from artifactstore.slices.recipe import CORRECTION_KEYS, RowsRecipe, refuse_keys
from artifactstore.slices.stored import unanswered
from artifactstore.slices.texts import prefill
from evaluators.generate.checker import Subject, Verdict, Verdicts
from manifests.codec import decode
from manifests.digest import Digest
from manifests.errors import BadInputError, about, suggest
from manifests.rows import Row
from manifests.samples import ORIGIN, SAMPLES_FILE, SKIPPED_FILE, Answer, Retry, Sample, Skip, Slot, origin_of

T = TypeVar("T", bound=Slot)


SOLVED = "another sample solved the row"
NO_FEEDBACK = "the verdict has no feedback"


def rows_from_samples(source: ResultSource) -> Iterator[Row]:
    recipe, sampled = source.recipe, _Sampled(source)
    refuse_keys(recipe, ["chat"], "a result of `generate`")
    if recipe.template:
        return _correction_rows(sampled, Template(recipe.template, source.folder), recipe)
    refuse_keys(recipe, CORRECTION_KEYS, "no correction round without a `template`")
    return _answer_rows(sampled, recipe)


class _Sampled:
    """The samples that a recipe picks from a result: those of one slice, by one model or by each."""

    def __init__(self, source: ResultSource) -> None:
        recipe: RowsRecipe = source.recipe
        self.source, self.spec, self._recipe = source, source.spec, recipe
        self.slice = self._choose_slice()
        cells = (cell for cell in source.result.cells if cell.slice == self.slice)
        complete = [cell.model for cell in cells if cell.status == "complete"]
        self.own = recipe.answers == "own" or (recipe.answers is None and len(self.spec.models) > 1)
        self.authors = self._choose_authors([name for name in complete if name])  # name: fingerprint of the weights
        if len(self.authors) > 1 and (cut := next((key for key in ("first", "sample") if getattr(recipe, key)), None)):
            raise BadInputError(
                f"`{cut}` would take other rows for each model of {recipe.source}",
                hint='Choose rows with `where`, or set `answers = "baseline"`.',
            )

    def _choose_slice(self) -> str:
        names = [each.name for each in self.spec.slices]
        chosen = self._recipe.slice or (names[0] if len(names) == 1 else None)
        if chosen is None:
            raise BadInputError(
                f"{self._recipe.source} has samples of several slices", f"Set `slice` to one of: {', '.join(names)}."
            )
        if chosen not in names:
            raise BadInputError(f"{self._recipe.source} has no slice `{chosen}`", hint=suggest(chosen, names))
        return chosen

    def _choose_authors(self, complete: list[str]) -> dict[str, Digest]:
        weights = {model.name: model.weights.digest for model in self.spec.models}
        wanted = self.spec.baseline if self._recipe.answers in (None, "baseline") else self._recipe.answers
        if not complete or not (self.own or wanted in complete):
            raise BadInputError(
                f"{self._recipe.source} has no samples by `{wanted}` on {self.slice}",
                hint=suggest(str(wanted), ["own", *complete]),
            )
        # Two names for the same weights have the same samples, and the first stands for both.
        names = {weights[name]: name for name in reversed(complete if self.own else [str(wanted)])}
        return {name: author for author, name in reversed(names.items())}

    def only_for(self, model: str) -> Digest | None:
        return self.authors[model] if self.own else None

    def samples(self) -> Iterator[Sample]:
        return self._records(SAMPLES_FILE, Sample)

    def skips(self) -> Iterator[Skip]:
        return self._records(SKIPPED_FILE, Skip)

    def _records(self, path: str, kind: type[T]) -> Iterator[T]:
        with self.source.open(path) as lines:
            for record in (decode(line, kind, path) for line in lines):
                if record.slice == self.slice and record.model in self.authors:
                    yield record

    def verdicts(self, file: str, keep: Sequence[str]) -> Verdicts:
        """Checked against all the samples, so that nothing is made of a file that is short of one."""
        first = next(self.samples(), None)
        models = [model.name for model in self.spec.models]
        subject = Subject(models, self.slice, len(self.spec.slices) > 1, first.round if first else 0)
        verdicts = Verdicts(self.source, file, subject, keep)
        for sample in self.samples():
            verdicts.of(sample)
        verdicts.require_all_claimed(self.authors)
        return verdicts


def _row_id(slot: Slot) -> str:
    """Distinct among the rows that one model reads, and equal across models, so that their own answers pair up."""
    return f"{slot.id}/{slot.sample}"


def _answer_rows(sampled: _Sampled, recipe: RowsRecipe) -> Iterator[Row]:
    """A row for each sample, whose completion is the target. One prompt's samples are a group, unless it had one."""
    verdicts = sampled.verdicts(recipe.verdicts, [*recipe.keep, *recipe.where]) if recipe.verdicts else None
    vocabularies = {cell.model: cell.tokens.vocabulary for cell in sampled.spec.cells if cell.slice == sampled.slice}
    # A prompt that was never answered still counts against a model, so it stays, as a row with nothing to score.
    unanswered = [skip for skip in sampled.skips() if skip.round == 0]
    sizes = Counter(slot.model for slot in chain(sampled.samples(), unanswered))

    def row(slot: Slot, digest: Digest | None, columns: dict[str, Any], **content: Any) -> Row:
        parent = slot.parent.digest if slot.parent else None
        origin = Answer(sampled.only_for(slot.model), vocabularies[slot.model], digest, parent, sizes[slot.model])
        place = {"model": slot.model, "prompt_id": slot.id, "sample": slot.sample, "round": slot.round}
        columns = columns | place | {ORIGIN: msgspec.to_builtins(origin)}
        return Row(_row_id(slot), slot.group or slot.id, columns=columns, **content)

    blank: dict[str, Any] = {}
    for sample in sampled.samples():
        columns = sample.columns | _verdict_columns(verdicts.of(sample) if verdicts else None)
        columns |= {name: getattr(sample, name) for name in ("logprobs", "model_logprobs", "finish_reason")}
        columns |= {"completion_tokens": len(sample.completion_ids)}
        blank = blank or dict.fromkeys(columns)
        digest = sample.as_parent(sampled.authors[sample.model]).digest
        tokens = sample.prompt_ids + sample.completion_ids
        yield row(sample, digest, columns, tokens=tokens, answer_start=len(sample.prompt_ids))
    failed = _verdict_columns(Verdict(False, "", {}) if verdicts else None)
    for skip in unanswered:
        yield row(skip, None, blank | failed | {"completion_tokens": 0}, tokens=())


def _verdict_columns(verdict: Verdict | None) -> dict[str, Any]:
    return verdict.columns | {"accepted": verdict.accepted, "feedback": verdict.feedback} if verdict else {}


def _correction_rows(sampled: _Sampled, template: Template, recipe: RowsRecipe) -> Iterator[Row]:
    if recipe.verdicts is None:
        raise BadInputError(
            f"A `template` on {recipe.source} makes a correction round, which needs `verdicts`",
            hint="Name the checker's file: a line for each sample, with id, sample, accepted and feedback.",
        )
    verdicts = sampled.verdicts(recipe.verdicts, template.variables)
    solved = {(each.model, each.id) for each in sampled.samples() if verdicts.of(each).accepted}
    if all((each.model, each.id) in solved for each in sampled.samples()):
        raise BadInputError(f"Every row of {recipe.source} is solved", hint="Score the rounds so far with `pass-at-k`.")
    for sample, asked in _with_their_rows(sampled):
        verdict = verdicts.of(sample)
        if verdict.accepted:
            continue
        first, skip = _first_row(asked), None
        if (sample.model, sample.id) in solved:
            skip = SOLVED
        elif not verdict.feedback and recipe.no_feedback == "skip":
            skip = NO_FEEDBACK
        row = first
        if verdict.feedback and not skip:
            row = _corrected(first, asked, sample, _prompt(template, first, sample, verdict), history=recipe.history)
        parent = sample.as_parent(sampled.authors[sample.model])
        origin = Retry(sampled.only_for(sample.model), parent, sample.trajectory_tokens, _content(first), skip)
        columns = sample.columns | {ORIGIN: msgspec.to_builtins(origin)}
        yield replace(row, id=_row_id(sample), group=sample.group, columns=columns)


def _with_their_rows(sampled: _Sampled) -> Iterator[tuple[Sample, Row]]:
    """Each model's samples are in the order of the slice that they were drawn for, so the two are read together."""
    model, number, row = None, -1, Row("")
    for sample in sampled.samples():
        if sample.model != model:
            model, number, rows = sample.model, -1, enumerate(sampled.source.rows(sampled.slice))
        while number < sample.row:
            number, row = next(rows)
        yield sample, row


def _first_row(asked: Row) -> Row:
    origin = origin_of(asked.columns)
    return msgspec.convert(origin.first | {"id": asked.id}, Row) if isinstance(origin, Retry) else unanswered(asked)


def _content(row: Row) -> dict[str, Any]:
    names = ("text", "prompt", "messages", "tokens", "tools", "chat_template_kwargs", "choices", "gold", "shots")
    return {name: value for name in names if (value := getattr(row, name)) or value == 0}


def _prompt(template: Template, first: Row, sample: Sample, verdict: Verdict) -> str:
    values = sample.columns | verdict.columns | prompt_variable(first)
    values |= {"id": sample.id, "sample": sample.sample, "round": sample.round + 1, "feedback": verdict.feedback}
    values |= {"finish_reason": sample.finish_reason} | ({} if sample.text is None else {"completion": sample.text})
    with about(f"Sample {sample.sample} of id {sample.id!r:.80}"):
        return template.render(values)


def _corrected(first: Row, asked: Row, sample: Sample, prompt: str, *, history: bool) -> Row:
    if not history:
        return with_prompt(first, prompt)
    if asked.messages is None:
        raise BadInputError("`history` needs chat rows", hint="Remove it, and quote `completion` in the template.")
    earlier, started = unanswered(asked).messages or (), prefill(asked)
    earlier, again = (earlier, ()) if started is None else (earlier[:-1], earlier[-1:])
    turns = ({"content": f"{started or ''}{sample.text}", "role": "assistant"}, {"content": prompt, "role": "user"})
    return replace(first, messages=(*earlier, *turns, *again))
