"""Shell completion of refs. Each Tab starts the program, so this only lists folders, and it never fails."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from artifactstore.cli.app import App
from artifactstore.store import names
from artifactstore.store.catalogue import ARTIFACTS, digests_in
from artifactstore.store.spec_layout import SPECS
from artifactstore.store.volume import Volume
from manifests.digest import short
from manifests.errors import ArtstoreError


def complete_ref(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names, a name's versions after `@`, and digests once a digit has been typed."""
    found: list[str] = []
    with suppress(ArtstoreError, OSError):
        store = _store(context)
        name, versioned, _ = typed.partition("@")
        if versioned:
            found = [f"{name}@v{number + 1}" for number in range(len(names.history(store, name)))]
        else:
            found = names.all_names(store)
        if typed or not found:
            found += map(short, digests_in(store, ARTIFACTS) + digests_in(store, SPECS))
    return [CompletionItem(ref) for ref in found if ref.startswith(typed)]


def complete_spec(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Stored specs whose digests start as typed, and otherwise files."""
    found: list[str] = []
    with suppress(ArtstoreError, OSError):
        found = [ref for ref in map(short, digests_in(_store(context), SPECS)) if typed and ref.startswith(typed)]
    return [CompletionItem(ref) for ref in found] or [CompletionItem(typed, type="file")]


def _store(context: click.Context) -> Volume:
    return context.ensure_object(App).store()
