"""A chat row as the text that its template writes for the whole of it, and which of its characters are targets.

Where a template marks the assistant's text with `{% generation %}`, that decides. Otherwise a turn runs from the end of
the generation prompt through its end-of-turn token.

To learn where each part of a row went, the row is rendered again with a mark at the end of each. Without its marks that
text must be the first, and a part whose mark is missing was left out. So the work is linear in the turns.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from artifactstore.slices.texts import (
    REASONING,
    arguments_of,
    call_text,
    is_call,
    is_target,
    prefill,
    reasoning,
    says_something,
    shared_length,
    wrapped,
)
from artifactstore.slices.tokenizer import Tokenizer
from manifests.errors import BadInputError
from manifests.rows import Row

Turn = dict[str, Any]
Span = tuple[int, int]

# Some templates write today's date, which would give another spec every day.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2024') | replace('%m', '07') | replace('%d', '26')"
    " | replace('%B', 'July') | replace('%b', 'Jul') }}{% endmacro %}"
)
_MASKED = re.compile(r"\{%-?\s*generation\s*-?%\}")
_MARK = re.compile(r"zq7mark(\d+)kram7qz")  # letters and digits, which no filter escapes
# Templates look for a tag or a switch such as /no_think at the end of a turn, so a mark goes before it.
_LAST_TAG = re.compile(r"(</?\w+>|/(no_?)?think)$")
_LONGEST_TAG = 40
_TAG = re.compile(r"(</?\w+>)")
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_EXCHANGES = (["user", "assistant"], ["system", "user", "assistant"])
_QUESTION = {"role": "user", "content": "?"}


class UnwritableError(BadInputError):
    """A row that the template does not write."""


class Passage(NamedTuple):
    """Text to be encoded as a whole."""

    text: str
    spans: list[Span]  # the characters to score
    bytes: int | None  # of the source text behind them


class _Form(NamedTuple):
    """One of the ways in which templates expect the same turns."""

    wrapped: bool = False  # calls and tools lie under `function`
    arguments_as_text: bool = False
    null_content: bool = False  # for a turn that only calls
    content_as_parts: bool = False


_FORMS = (_Form(), _Form(content_as_parts=True))
_FORMS_WITH_TOOLS = (*_FORMS, _Form(True), _Form(True, True), _Form(True, True, True))


class _Part(NamedTuple):
    turn: int  # -1 for the tools
    field: str
    tail: str  # what follows the mark in the row
    size: int  # in bytes


class _Marked:
    """A row's turns and tools, with a numbered mark in each part."""

    def __init__(self, turns: Sequence[Turn], tools: Sequence[dict[str, Any]] | None) -> None:
        self.parts: list[_Part] = []
        self.of_turn: list[range] = []  # the numbers of each turn's parts
        self.turns = [self._turn(number, turn) for number, turn in enumerate(turns)]
        self.tools = tools and [self._tool(tools[0]), *tools[1:]]

    def _turn(self, number: int, turn: Turn) -> Turn:
        first, marked, content = len(self.parts), dict(turn), turn["content"]
        if len(turn) > 2 and (thought := reasoning(turn)).strip():
            text = self._text(number, "reasoning", thought)
            marked |= {key: text for key in REASONING if turn.get(key)}
        if turn["role"] == "assistant" and content.rstrip().endswith("</think>"):
            if _TAG.sub("", content).strip():
                marked["content"] = self._text(number, "reasoning within content", content)
        elif content.strip() and not (turn["role"] == "system" and _LAST_TAG.fullmatch(content.strip())):
            marked["content"] = self._text(number, "content", content)
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._call(number, call) for call in turn["tool_calls"]]
        self.of_turn.append(range(first, len(self.parts)))
        return marked

    def _text(self, number: int, name: str, text: str) -> str:
        body = text.rstrip()
        if tag := _LAST_TAG.search(body, max(len(body) - _LONGEST_TAG, 0)):
            before = body[: tag.start()].rstrip()
            body = body if not before or before.endswith("think>") else before
        return body + self._mark(_Part(number, name, text[len(body) :], len(text.encode()))) + text[len(body) :]

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        mark = self._mark(_Part(number, "tool_calls", "", len(call_text(call).encode(errors="replace"))))
        return _changed(call, name=call.get("function", call)["name"] + mark)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function", tool)
        for key in ("description", "name"):
            if isinstance(function, dict) and isinstance(text := function.get(key), str) and text.strip():
                return _changed(tool, **{key: self._text(-1, "tools", text)})
        return tool

    def _mark(self, part: _Part) -> str:
        self.parts.append(part)
        return _mark(len(self.parts) - 1)


def _mark(number: int) -> str:
    return f"zq7mark{number}kram7qz"


def _changed(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """A call or a tool with other fields in its function."""
    return call | {"function": call["function"] | fields} if "function" in call else call | fields


def _without_marks(text: str) -> tuple[str, dict[int, int]]:
    """The text, and where in it each mark first stood."""
    pieces = _MARK.split(text)
    places: dict[int, int] = {}
    place = 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(before)
        places.setdefault(int(number), place)
    return "".join(pieces[::2]), places


class ChatTemplate:
    def __init__(
        self, source: str, tokenizer: Tokenizer, arguments: Mapping[str, Any] | None = None, *, allow: bool = False
    ) -> None:
        """`allow` takes rows of which the template leaves out a part."""
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template  # `apply_chat_template` gives the mask only in tokens
        self._source = _FIXED_DATE + source if "strftime_now" in source else source
        self._arguments = {**tokenizer.library.special_tokens_map, **(arguments or {})}
        self._allow_unwritten = allow
        self._has_mask = bool(_MASKED.search(source))
        self._knows_developer = "developer" in source
        self.special = tokenizer.special_pattern
        self.unwritten: Counter[str] = Counter()  # the rows so far of which the template left out each kind of part

    def prompt(self, row: Row) -> list[Passage]:
        """The conversation without its final answer, ready for the model to give one or to go on from a prefill."""
        turns = row.messages or ()
        if prefill(row):
            written = self._written(row, turns, ready=False)
            text, _ = self.render(written.turns, row.tools, row.chat_template_kwargs, written.form, continued=True)
            return [Passage(text, [], None)]
        history = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
        return [Passage(self._written(row, history, ready=True).text, [], None)] if history else []

    def open_ended(self, turns: Sequence[Turn], *, answered: bool) -> str:
        """The turns just as they are, ready for an answer, or for the rest of the one that the last turn begins."""
        return self.render(turns, None, None, _FORMS[0], ready=not answered, continued=answered)[0]

    def answers(self, row: Row, *, last_only: bool) -> list[Passage]:
        turns = row.messages or ()
        numbers = [number for number, turn in enumerate(turns) if is_target(turn)][-1 if last_only else 0 :]
        if not any(says_something(turns[number]) for number in numbers):
            return []
        if not self._has_mask and (passage := self._single_exchange(row, turns)):
            return [passage]
        written = self._written(row, turns, ready=False)
        passage = written.passage(numbers)
        if written.cut_content:
            self.unwritten["a part of an answer, such as its reasoning"] += 1
        return [passage]

    def _single_exchange(self, row: Row, turns: Sequence[Turn]) -> Passage | None:
        """The commonest row needs no marks if the template writes it word for word, which saves a third of the work."""
        if row.tools or [len(turn) == 2 and turn["role"] for turn in turns] not in _EXCHANGES:
            return None
        try:
            text = self.render(turns, None, row.chat_template_kwargs, _FORMS[0])[0]
            prompt = self.render(turns[:-1], None, row.chat_template_kwargs, _FORMS[0], ready=True)[0]
        except UnwritableError:
            return None
        *asked, answer = [turn["content"].strip() for turn in turns]
        is_whole = text.startswith(prompt) and all(words in prompt for words in asked)
        found = text.find(answer, len(prompt)) if is_whole and answer else -1
        # Words that stand there twice may be the template's own.
        if found < 0 or text.rfind(answer) != found or not (closed := self.special.search(text, found + len(answer))):
            return None
        return Passage(text, [(len(prompt), closed.end())], len(turns[-1]["content"].encode()))

    def _written(self, row: Row, turns: Sequence[Turn], *, ready: bool) -> "_Written":
        """The row in the first form that the template writes whole, or else in the one of which it writes most."""
        turns = [turn if len(turn) == 2 and turn["role"] != "developer" else self._tidied(turn) for turn in turns]
        marked = _Marked(turns, row.tools)
        has_tools = row.tools or any("tool_calls" in turn for turn in turns)
        attempts, errors = [], []
        for form in _FORMS_WITH_TOOLS if has_tools else _FORMS:
            try:
                attempts.append(_Written(self, row, turns, marked, form, ready))
            except UnwritableError as error:
                errors.append(error)
                continue
            if not attempts[-1].lost:
                break
        if not attempts:
            raise errors[0]
        best = min(attempts, key=lambda attempt: len(attempt.lost))
        if best.lost and not self._allow_unwritten:
            raise UnwritableError(
                f"the chat template leaves out {_described(best.lost[0], turns)}",
                hint='Set another `chat_template`, or `unwritten = "allow"` under [params] to go on without it.',
            )
        if best.missing:
            self.unwritten.update({_kind(part, turns) for part in best.missing})
        return best

    def _tidied(self, turn: Turn) -> Turn:
        turn = {key: value for key, value in turn.items() if key != "tool_calls" or value}
        if not all(map(is_call, turn.get("tool_calls", ()))):  # in a slice that an older artstore made
            raise UnwritableError("a turn's `tool_calls` are not calls", hint="Make the slice again from its file.")
        return turn | {"role": "system"} if turn["role"] == "developer" and not self._knows_developer else turn

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[dict[str, Any]] | None,
        arguments: Mapping[str, Any] | None,
        form: _Form,
        *,
        ready: bool = False,
        masked: bool = False,
        continued: bool = False,
    ) -> tuple[str, list[Span]]:
        given = {**self._arguments, **(arguments or {})}
        if tools:
            given["tools"] = list(map(wrapped, tools) if form.wrapped else tools)
        try:
            texts, masks = self._render(
                conversations=[[_in_form(turn, form) for turn in turns]],
                chat_template=self._source,
                add_generation_prompt=ready,
                continue_final_message=continued,
                return_assistant_tokens_mask=masked and self._has_mask,
                **given,
            )
        except Exception as error:  # a template can raise anything
            raise UnwritableError(
                f"the chat template fails: {error!s:.300}", hint="Correct the row, or set another `chat_template`."
            ) from None
        return texts[0], masks[0] if masks else []


def _in_form(turn: Turn, form: _Form) -> Turn:
    if form.content_as_parts:
        turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = arguments_of(call)
        if form.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(_changed(wrapped(call) if form.wrapped else call, arguments=arguments))
    return turn | {"tool_calls": calls} | ({"content": None} if form.null_content and not turn["content"] else {})


def _kind(part: _Part, turns: Sequence[Turn]) -> str:
    if part.field == "content":
        return f"a turn of the role `{turns[part.turn]['role']:.40}`"
    return "reasoning" if part.field.startswith("reasoning") else f"`{part.field}`"


def _described(part: _Part, turns: Sequence[Turn]) -> str:
    if part.turn < 0:
        return "the row's `tools`"
    what = {"content": "the words", "reasoning": "the reasoning"}.get(part.field, f"the `{part.field}`")
    return f"{what} of turn {part.turn + 1}, whose role is `{turns[part.turn]['role']:.40}`"


@dataclass
class _Written:
    """A row as the template writes it in one form."""

    template: ChatTemplate
    row: Row
    turns: Sequence[Turn]
    marked: _Marked
    form: _Form
    ready: bool
    cut_content: bool = False
    _headers: dict[Any, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = (self.row.chat_template_kwargs, self.form)
        render = self.template.render
        self.text, self.mask = render(self.turns, self.row.tools, *settings, ready=self.ready, masked=not self.ready)
        bare, self.places = _without_marks(render(self.marked.turns, self.marked.tools, *settings, ready=self.ready)[0])
        # A template that takes only plain text prints a list of parts as Python would.
        if bare != self.text or (self.form.content_as_parts and "[{'type': 'text', 'text': " in self.text):
            raise _not_found("the turns")
        self.missing = [part for number, part in enumerate(self.marked.parts) if number not in self.places]
        self.lost = [part for part in self.missing if not self._may_leave_out(part)]

    def _may_leave_out(self, part: _Part) -> bool:
        """Reasoning models are not shown their earlier thoughts, so their templates leave those out on purpose."""
        is_earlier = self.ready or part.turn < len(self.turns) - 1
        return part.field == "reasoning within content" or (part.field == "reasoning" and is_earlier)

    def passage(self, numbers: Sequence[int]) -> Passage:
        """The text, with these turns as its targets."""
        masked = self._masked() if self.mask else None
        spans: list[Span] = []
        size = 0
        for number in numbers:
            own = masked[number] if masked else self._span(number)
            size += self._bytes(number, own) if own else 0
            for start, end in own:
                if spans and start <= spans[-1][1]:
                    start = spans.pop()[0]
                spans.append((start, end))
        return Passage(self.text, spans, size)

    def _masked(self) -> dict[int, list[Span]]:
        """The template's own ranges, each given to the last assistant turn that starts before it."""
        numbers = [number for number, turn in enumerate(self.turns) if turn["role"] == "assistant"]
        floors = [self.places.get(self._mark_before(number), 0) for number in numbers]
        spans: dict[int, list[Span]] = {number: [] for number in numbers}
        for start, end in self.mask:
            if start < end:
                spans[numbers[max(bisect_left(floors, start + 1) - 1, 0)]].append((start, end))
        return spans

    def _own_marks(self, number: int) -> list[int]:
        return sorted(
            (mark for mark in self.marked.of_turn[number] if mark in self.places), key=self.places.__getitem__
        )

    def _mark_before(self, number: int) -> int:
        """The last that was written of the turns before this one, or -1."""
        marks: list[int] = []
        for earlier in reversed(range(number)):
            marks += self._own_marks(earlier)
            if marks and self.turns[earlier]["role"] != "tool":
                break
        return max(marks, key=self.places.__getitem__, default=-1)

    def _span(self, number: int) -> list[Span]:
        marks = self._own_marks(number)
        if not says_something(self.turns[number]) or (self.marked.of_turn[number] and not marks):
            return []
        start = self._start(number)
        if marks and start > self.places[marks[0]]:
            raise _not_found(f"turn {number + 1}")
        end = self._end(number, marks[-1] if marks else None, start)
        fields = [self.marked.parts[mark].field for mark in marks[-2:]]
        is_answered = number + 1 < len(self.turns) and self.turns[number + 1]["role"] == "tool"
        if not (is_answered and fields == ["tool_calls", "content"]):
            return [(start, end)]
        # Some templates write a turn's words after its calls, and what the tools answer between the two.
        words = self.text.rfind(self.turns[number]["content"].strip(), self.places[marks[-2]], end)
        if words < 0:
            raise _not_found(f"turn {number + 1}")
        return [(start, min(self._end(number, marks[-2], start), words)), (words, end)]

    def _start(self, number: int) -> int:
        """Where the generation prompt ends. If the turn does not go on from that, where its own header does."""
        mark = self._mark_before(number)
        part, place = self.marked.parts[mark] if mark >= 0 else None, self.places.get(mark, 0)
        # What stands between the words of one turn and the next answer is the same all through a conversation.
        is_usual = part and part.field == "content" and part.turn == number - 1
        key = (self.turns[number - 1]["role"], part.tail) if part and is_usual else number
        if key not in self._headers:
            self._headers[key] = [self._after(mark, self._history(number, part), ready=True)] if number else []
        headers = self._headers[key]
        if headers and self.text.startswith(headers[0], place):
            return place + len(headers[0])
        if len(headers) < 2:
            answer = _mark(len(self.marked.parts))
            turns = [*self._history(number, part), {"role": "assistant", "content": answer}]
            headers.append(self._after(mark, turns, until=answer))
        return max(self._through(header, place) for header in headers)

    def _history(self, number: int, last: _Part | None) -> list[Turn]:
        """The turns before this one. After a call with an empty result, which may recur, only the nearest."""
        turns = self.marked.turns
        if last is None or turns[last.turn]["role"] != "assistant":
            return turns[:number]
        return [*(turn for turn in turns[:1] if turn["role"] == "system"), _QUESTION, *turns[last.turn : number]]

    def _end(self, number: int, mark: int | None, start: int) -> int:
        """Just after the token that closes the turn. Whatever follows that is not the model's to say."""
        part = (
            self.marked.parts[mark] if mark is not None else _Part(number, "content", self.turns[number]["content"], 0)
        )
        place = start if mark is None else self.places[mark]
        closing = self.text[place:] if number == len(self.turns) - 1 else self._closing(number, mark, part)
        shared = shared_length(closing, self.text[place : place + len(closing)])
        special = self.template.special
        if part.field == "content":
            words = shared_length(part.tail.rstrip(), closing)
            if special.search(closing, words) and (found := special.search(self.text, place + words)):
                return found.end()
            return place + (len(closing[:shared].rstrip()) if closing[words:shared].strip() else shared)
        shared = min(shared, len(closing.removesuffix(self._epilogue)))
        # A call may hold special tokens of its own, and the last turn may be closed by another than the rest.
        tokens = [token for token in special.finditer(closing) if token.start() < shared < token.end()]
        if tokens and (found := special.match(self.text, place + tokens[0].start())):
            return found.end()
        return place + len(closing[:shared].rstrip())

    @cached_property
    def _epilogue(self) -> str:
        """What the template writes after it has closed the last answer, such as a generation prompt unasked for."""
        mark = len(self.marked.parts)
        closing = self._after(mark, [_QUESTION, {"role": "assistant", "content": _mark(mark)}], with_tools=False)
        return closing[found.end() :] if (found := self.template.special.search(closing)) else ""

    def _closing(self, number: int, mark: int | None, part: _Part) -> str:
        """What follows a turn's last mark when the conversation ends with it."""
        key = ("closing", part.tail) if part.field == "content" else ("closing", number)
        if key not in self._headers:
            turn = self.marked.turns[number]
            if part.field == "tool_calls" and mark != self._own_marks(number)[-1]:
                turn = turn | {"content": ""}
            if mark is None:
                mark = len(self.marked.parts)
                turn = turn | {"content": _mark(mark) + turn["content"]}
            self._headers[key] = [self._after(mark, [_QUESTION, turn], with_tools=False)]
        return self._headers[key][0]

    def _after(
        self, mark: int, turns: Sequence[Turn], *, ready: bool = False, with_tools: bool = True, until: str = ""
    ) -> str:
        """What the template writes after a mark, for some of the row's turns."""
        tools = self.row.tools if with_tools else None
        text = self.template.render(turns, tools, self.row.chat_template_kwargs, self.form, ready=ready)[0]
        bare, places = _without_marks(text.partition(until)[0] if until else text)
        if mark >= 0 and mark not in places:
            raise _not_found("the turns")
        return bare[places.get(mark, 0) :]

    def _through(self, header: str, place: int) -> int:
        """How far the text goes on with a header, in whole tags and words."""
        for unit in _UNIT.findall(header):
            if not self.text.startswith(unit, place):
                break
            place += len(unit)
        return place

    def _bytes(self, number: int, spans: Sequence[Span]) -> int:
        """Of the parts of a turn that are scored, as the row has them, so that they are the same for every template."""
        parts = [
            self.marked.parts[mark]
            for mark in self._own_marks(number)
            if any(start <= self.places[mark] <= end for start, end in spans)
        ]
        size = sum(part.size for part in parts if not part.field.endswith("content"))
        content, scored = self.turns[number]["content"], "".join(self.text[start:end] for start, end in spans)
        if content.strip() in scored:
            return size + len(content.encode())
        pieces = _TAG.split(content)
        self.cut_content |= any(piece.strip() not in scored for piece in pieces[::2])
        return size + sum(len(piece.encode()) for piece in pieces if piece.strip() in scored)


def _not_found(what: str) -> UnwritableError:
    return UnwritableError(
        f"{what} cannot be found in what the chat template writes", hint="Set another `chat_template`."
    )
