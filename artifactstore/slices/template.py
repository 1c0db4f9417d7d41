"""Prompts from a Jinja template. It runs in a sandbox, and a name that has no value is an error, never a blank."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from artifactstore.slices.readers.base import LONGEST_ROW
from manifests.errors import BadInputError

_LARGEST_POWER = 4096  # bits


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own sandbox would let one product or power fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            too_large = isinstance(left, int) and left.bit_length() * right > _LARGEST_POWER
        else:
            pairs = ((left, right), (right, left))
            too_large = any(
                isinstance(one, str | list | tuple) and len(one) * times > LONGEST_ROW for one, times in pairs
            )
        if too_large:
            raise OverflowError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


def _blank_if_null(value: Any) -> Any:
    """An empty cell is "" in a table and null in JSON, and neither should put "None" in a prompt."""
    return "" if value is None else value


class Template:
    def __init__(self, setting: str, folder: Path) -> None:
        """`setting` is the template itself, or else a file, whose last newline is no part of it."""
        inline = "{{" in setting or "{%" in setting
        self._name = "the template" if inline else setting
        sandbox = _Sandbox(undefined=StrictUndefined, keep_trailing_newline=inline, finalize=_blank_if_null)
        try:
            parsed = sandbox.parse(setting if inline else (folder / setting).read_text("utf-8-sig"))
            self.variables = sorted(meta.find_undeclared_variables(parsed))
            self._template = sandbox.from_string(parsed)
        except (OSError, ValueError, RecursionError) as error:
            raise BadInputError(
                f"The template {setting:.80} cannot be read: {getattr(error, 'strerror', error)}",
                hint='`template` is a UTF-8 Jinja file, or the template itself, such as "Solve {{ question }}".',
            ) from None
        except TemplateSyntaxError as error:
            raise BadInputError(f"Line {error.lineno} of {self._name}: {error.message}", "Correct the Jinja.") from None

    def render(self, values: Mapping[str, Any]) -> str:
        pieces, size = [], 0
        try:
            for piece in self._template.generate(values):
                pieces.append(piece)
                if (size := size + len(piece)) > LONGEST_ROW:
                    raise OverflowError(f"a prompt may have at most {LONGEST_ROW:,} characters")
            prompt = "".join(pieces)
            prompt.encode()  # half of a surrogate pair could not be stored
        except UndefinedError as error:
            known = ", ".join(values)
            raise BadInputError(
                f"{self._name} fails: {error.message}",
                hint=f"It can use: {known:.300}. A column of an earlier round must have been listed in its `keep`.",
            ) from None
        except Exception as error:  # a template can raise anything
            raise BadInputError(f"{self._name} fails: {error!s:.300}", hint="Correct the template.") from None
        if not prompt.strip():
            raise BadInputError(f"{self._name} gives an empty prompt", hint="Correct the template or the row.")
        return prompt
