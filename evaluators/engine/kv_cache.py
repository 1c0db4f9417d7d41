"""Runs a model over growing sequences: with keys and values in pages, in the model's own cache, or with no cache.

A model gets the fastest of these three decoders that has not proved wrong for it. A decoder yields some sequences with
the states of their last tokens. Before asking again, the caller appends a token to each of them and marks those that
have finished. It must be read inside `model.running()`.

With pages, sequences enter and leave a batch at any step. The pages in use always fill the front of the pool, so a step
reads them where they lie: nothing is padded to the longest sequence, and nothing is copied as a sequence grows. The
states of recurrent layers lie beside the pages, one for each sequence.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedModel

from artifactstore.machine import available_memory
from artifactstore.token_table import TokenRow
from evaluators.engine.attention import Rule, plugged_in, small_products
from evaluators.engine.checks import error_in
from evaluators.engine.devices import send
from evaluators.engine.forward import Batch, Carry, batches
from evaluators.engine.model import Model
from evaluators.engine.pieces import Ints, Piece, Prefixes, padded
from evaluators.engine.quantised import quantises_activations
from evaluators.engine.recurrence import States, StepRecurrence, TreeRecurrence, recurring_by

PAGE = 32  # tokens

PREFILL_TOKENS = 4096  # at most, since their keys and values wait beside the cache
CACHE_SHARE, STATE_SHARE = 0.5, 0.25  # of the free memory: for pages, and for recurrent states
_CLEARED_AHEAD = 32  # pages
_PROBE_STEPS = 2
_PROBE_PROMPT = 6
_PLAINLY_WRONG = 0.1  # a model that ignores its cache is off by about 1

PAGED, OWN_CACHE, NO_CACHE = "paged cache", "the model's own cache, one sample at a time", "no cache"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _distinct(parts: Sequence[Tensor]) -> list[Tensor]:
    return list({id(part): part for part in parts}.values())


class Pages:
    def __init__(self, like: Sequence[Tensor], capacity: int) -> None:
        """`like` is each layer's keys and then its values, as [lines, heads, width]. Layers may have the same."""
        self.capacity = capacity
        pools = {id(part): part.new_empty(capacity, part.shape[1], PAGE, part.shape[2]) for part in _distinct(like)}
        for keys in _distinct(like[::2]):  # these lie transposed in memory, as the queries multiply them
            pools[id(keys)] = pools[id(keys)].view(capacity, keys.shape[1], -1, PAGE).mT
        self.pools, self.by_layer = list(pools.values()), [pools[id(part)] for part in like]
        self.held: dict[Hashable, list[int]] = {}  # each sequence's pages, in order
        self._owners: list[tuple[Hashable, int]] = []  # each page's sequence, and its place among that one's pages
        self._cleared = 0

    def add(self, sequence: Hashable, prefilled: Sequence[Tensor], lines: Ints) -> None:
        """Take in a sequence whose tokens are these `lines` of each of `prefilled`."""
        self.held[sequence] = []
        self.extend(sequence, len(lines))
        numbers, offsets = np.divmod(np.arange(len(lines)), PAGE)
        places = send([np.array(self.held[sequence])[numbers], offsets, lines], self.pools[0].device)
        for pool, part in zip(self.pools, _distinct(prefilled), strict=True):
            page, offset, line = places.to(pool.device)
            pool[page, :, offset] = part[line]

    def extend(self, sequence: Hashable, length: int) -> None:
        held = self.held[sequence]
        while len(held) < pages_for(length):
            self._owners.append((sequence, len(held)))
            held.append(len(self._owners) - 1)
        # A mask does not hide a NaN in fresh memory. Clearing only what is reached leaves the rest uncommitted.
        if self._cleared < len(self._owners):
            reached = len(self._owners) + _CLEARED_AHEAD
            for pool in self.pools:
                pool[self._cleared : reached] = 0
            self._cleared = reached

    def remove(self, sequences: Sequence[Hashable]) -> None:
        """Move the last pages into the holes that these leave."""
        freed = {page for sequence in sequences for page in self.held.pop(sequence)}
        used = len(self._owners) - len(freed)
        holes = sorted(page for page in freed if page < used)
        movers = [page for page in range(used, len(self._owners)) if page not in freed]
        for hole, mover in zip(holes, movers, strict=True):
            sequence, place = self._owners[hole] = self._owners[mover]
            self.held[sequence][place] = hole
        del self._owners[used:]
        if holes:
            moves = send([holes, movers], self.pools[0].device)
            for pool in self.pools:
                target, source = moves.to(pool.device)
                pool.index_copy_(0, target, pool.index_select(0, source))


class PagedAttention:
    """One step, in which each sequence of `pages` reads one token at its position."""

    def __init__(self, pages: Pages, at: Mapping[Hashable, int]) -> None:
        device, held, positions = pages.pools[0].device, [pages.held[each] for each in at], np.array([*at.values()])
        counts = np.array([len(own) for own in held])
        in_order, firsts = np.concatenate(held), np.cumsum(counts) - counts
        rank = np.argsort(in_order)
        owners = np.repeat(np.arange(len(held)), counts)[rank]
        newest = in_order[firsts + positions // PAGE]
        self._pools = iter(pages.by_layer)
        self._by_sequence = send([firsts, newest, positions % PAGE], device)
        self._by_page = send([in_order, owners], device)
        starts = (rank - firsts[owners]) * PAGE
        self._ages = send((positions[owners] - starts)[:, None] - np.arange(PAGE), device)  # [pages, PAGE]
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Each of the three is [sequences, heads, width], and so is the output. The layers must call in order."""
        firsts, newest, offsets = self._by_sequence.to(query.device)
        in_order, owners = self._by_page.to(query.device)
        keys, values = next(self._pools)[: len(owners)], next(self._pools)[: len(owners)]
        keys[newest, :, offsets], values[newest, :, offsets] = key.to(keys.dtype), value

        # Heads that share their keys become more queries of one head: [pages, key heads, sharing, PAGE].
        asked = (query.float() * rule.scale).unflatten(1, (key.shape[1], -1))
        scores = rule.capped(small_products(asked.index_select(0, owners), keys.mT.float()))
        peaks = scores.add_(self._mask(rule.window).to(query.device)).amax(-1).flatten(1)

        # One softmax over all the pages of a sequence. Unlike `index_add`, a bag sums in the same order every time.
        def over_pages(by_page: Tensor, mode: str) -> Tensor:
            return F.embedding_bag(in_order, by_page.flatten(1).float(), firsts, mode=mode)

        peaks = over_pages(peaks, "max")
        weights = scores.sub_(peaks[owners].view(*scores.shape[:-1], 1)).mul_(math.log2(math.e)).exp2_()
        mixed = over_pages(small_products(weights.to(values.dtype), values), "sum")
        totals = over_pages(weights.sum(-1), "sum")
        if rule.sinks is not None:
            totals += (rule.sinks.flatten() - peaks).exp_()
        return (mixed.view(*totals.shape, -1) / totals[:, :, None]).to(value.dtype)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            visible = self._ages >= 0 if window is None else (self._ages >= 0) & (self._ages < window)
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]


@dataclass(eq=False)
class Growing:
    row: TokenRow
    tokens: list[int]  # the prompt, and then what has been drawn
    longest: int  # that `tokens` may become
    finished: bool = False

    @property
    def piece(self) -> Piece:
        return Piece(self.row, np.array(self.tokens), np.array([len(self.tokens) - 1]))


Steps = Iterator[tuple[Sequence[Growing], Tensor]]

Decoder = Callable[[Model, Sequence[Growing], int], Steps]


@dataclass(frozen=True)
class Prefilled:
    """A sequence whose prompt has been read."""

    sequence: Growing
    last: Tensor  # what the head takes
    keys_and_values: list[Tensor]  # of a whole batch
    lines: Ints  # its own among those
    states: list[Tensor]  # of the recurrent layers


def paged(model: Model, sequences: Sequence[Growing], slots: int) -> Steps:
    """Continuous batching. A sequence enters when there is a slot, and memory for the longest that it can become."""
    slots = _affordable_slots(model, sequences, slots)
    waiting = _prefilled(model, sequences, slots)
    upcoming = next(waiting, None)
    assert upcoming
    pages = Pages(upcoming.keys_and_values, _capacity(upcoming.keys_and_values, sequences, slots))
    states = States[Growing](upcoming.states, slots)
    active = states.owners
    while active or upcoming:
        lasts = [_paged_step(model, pages, states)] if active else []
        room = pages.capacity - sum(pages_for(each.longest) for each in active)
        while upcoming and len(active) < slots and (room := room - pages_for(upcoming.sequence.longest)) >= 0:
            pages.add(upcoming.sequence, upcoming.keys_and_values, upcoming.lines)
            states.add(upcoming.sequence, upcoming.states)
            lasts.append(upcoming.last[None])
            upcoming = next(waiting, None)
        yield active, torch.cat(lasts)
        finished = [each for each in active if each.finished]
        pages.remove(finished)
        states.remove(finished)


def _paged_step(model: Model, pages: Pages, states: States[Growing]) -> Tensor:
    for each in states.owners:
        pages.extend(each, len(each.tokens))
    at: dict[Hashable, int] = {each: len(each.tokens) - 1 for each in states.owners}
    ids, positions = send([[[each.tokens[-1] for each in states.owners]], [[*at.values()]]], model.device)
    attention = PagedAttention(pages, at)
    with plugged_in(model.module.config, attention), recurring_by(model.recurrent_code, StepRecurrence(states)):
        return model.states(ids, position_ids=positions)[0]


class _KeepingBatch(Batch):
    def prefilled(self, model: Model, sequences: Sequence[Growing]) -> Iterator[Prefilled]:
        ends, places = np.unique([lines[-1] for lines in self.lines], return_inverse=True)
        self._recurring = TreeRecurrence(self._layout, model.device, self._carry[model], ends.tolist())
        self._seen: list[tuple[Tensor, Tensor]] = []  # the new lines, and all of them
        lasts = self.states(model)
        cached = [whole for _, whole in self._seen[:-1]]  # the head's states come last
        self._seen.clear()
        for number, last, lines, place in zip(self.members, lasts, self.lines, places.tolist(), strict=True):
            yield Prefilled(sequences[number], last, cached, lines, [each[place] for each in self._recurring.finals])

    def _recurrence(self, model: Model) -> TreeRecurrence:
        return self._recurring

    def _with_carried(self, model: Model, new: Tensor) -> Tensor:
        """A layer that reuses an earlier one's keys and values gets the very same, so that they are cached once."""
        whole = super()._with_carried(model, new)
        alike = (kept for earlier, kept in self._seen if earlier.device == new.device and earlier.is_set_to(new))
        self._seen.append((new, next(alike, whole)))
        return whole


def _prefilled(model: Model, sequences: Sequence[Growing], slots: int) -> Iterator[Prefilled]:
    """Every distinct prefix is computed once, when it is due.

    Recurrent states are large however short the prompt, so no more of them are made at a time than there are slots.
    """
    alike = [list(group) for _, group in groupby(sorted(sequences, key=_tokens), key=_tokens)]
    step = slots if model.recurrent_code else len(alike)
    for first in range(0, len(alike), step):
        some = [each for group in alike[first : first + step] for each in group]
        pieces = [each.piece for each in some]
        carry: Carry = defaultdict(deque)
        for layout in Prefixes([piece.tokens for piece in pieces]).trees(min(model.batch_tokens, PREFILL_TOKENS)):
            yield from _KeepingBatch(pieces, layout, carry).prefilled(model, some)


def _tokens(sequence: Growing) -> list[int]:
    return sequence.tokens


def recurrent_states(model: Model) -> list[Tensor]:
    """What a sequence of one token holds beside its pages."""
    row = TokenRow(0, "", None, np.zeros(1, np.int32), (), None)
    return next(_prefilled(model, [Growing(row, [0], 1)], 1)).states


def _affordable_slots(model: Model, sequences: Sequence[Growing], slots: int) -> int:
    states = recurrent_states(model) if model.recurrent_code else []
    # As many again may be waiting.
    return max(1, min(slots, len(sequences), *(count // 2 for count in _affordable(states, STATE_SHARE))))


def _capacity(like: Sequence[Tensor], sequences: Sequence[Growing], slots: int) -> int:
    """Pages for a full batch of the longest sequences if they fit, and in any case for one."""
    needs = sorted((pages_for(each.longest) for each in sequences), reverse=True)
    tokens = _affordable([part[0] for part in _distinct(like)], CACHE_SHARE)
    return max(needs[0], min(sum(needs[:slots]), min(tokens) // PAGE))


def _affordable(parts: Sequence[Tensor], share: float) -> list[int]:
    """For each device, how many copies of its parts fit in this share of its free memory."""
    return [
        int(_free_bytes(device) * share) // sum(part.nbytes for part in parts if part.device == device)
        for device in {part.device for part in parts}
    ]


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()  # torch still holds the last chunk's pages
    return torch.cuda.mem_get_info(device)[0]


def own_cache(model: Model, sequences: Sequence[Growing], slots: int) -> Steps:
    """One sequence at a time in transformers' own cache, which also holds recurrent state."""
    alike = [(prompt, list(group)) for prompt, group in groupby(sequences, key=lambda each: each.tokens[:-1])]
    for prompt, group in alike:
        prefilled = DynamicCache(config=model.module.config)
        if prompt:
            model.states(send([prompt], model.device), cache=prefilled, use_cache=True)
        for each in group:
            cache = deepcopy(prefilled)
            while not each.finished:
                yield [each], model.states(send([each.tokens[-1:]], model.device), cache=cache, use_cache=True)[0]


def uncached(model: Model, sequences: Sequence[Growing], slots: int) -> Steps:
    """The whole forward pass for every token, which suits any model."""
    waiting = iter(sequences)
    active: list[Growing] = []
    budget = 1 if model.batching == "one row at a time" else model.batch_tokens
    while active := [*active, *islice(waiting, slots - len(active))]:
        pieces = [each.piece for each in active]
        for batch in batches(pieces, padded([piece.tokens for piece in pieces], budget)):
            yield [active[number] for number in batch.members], batch.states(model)
        active = [each for each in active if not each.finished]


DECODERS: dict[str, Decoder] = {PAGED: paged, OWN_CACHE: own_cache, NO_CACHE: uncached}


def choose_decoder(model: Model, sequences: Sequence[Growing]) -> str:
    if model.batching == "prefix tree" and PAGED not in model.unusable:
        return PAGED
    usable = isinstance(model.module, PreTrainedModel) and OWN_CACHE not in model.unusable
    return (
        OWN_CACHE if usable and _keys_stay_valid(model, sequences) and _uses_its_cache(model, sequences) else NO_CACHE
    )


def _uses_its_cache(model: Model, sequences: Sequence[Growing]) -> bool:
    """Many models ignore one, which the check would show only after a whole chunk had been drawn the slow way."""
    row = max((each.row for each in sequences), key=lambda row: len(row.tokens))
    length = min(_PROBE_PROMPT + _PROBE_STEPS - 1, max(each.longest for each in sequences) - 1)
    ids = np.resize(row.tokens, (1, length))  # the prompt's ids are known to be in the vocabulary
    with model.running():
        expected = model.states(send(ids, model.device))[:, -_PROBE_STEPS:]
        return error_in(partial(_forced_states, model, row, ids[0].tolist()), expected[0]) < _PLAINLY_WRONG


def _keys_stay_valid(model: Model, sequences: Sequence[Growing]) -> bool:
    """LongRoPE turns every earlier position differently once a sequence outgrows the original context."""
    if model.batching != "one row at a time":
        return True
    original: int = getattr(model.module.config.get_text_config(), "original_max_position_embeddings", 0) or 0
    if not original:
        return quantises_activations(model.module)  # which is then why its rows are read alone
    return all(each.longest <= original for each in sequences)


def _forced_states(model: Model, row: TokenRow, tokens: list[int]) -> Tensor:
    """[steps, width]: the states at the last of `tokens`, from the model's own cache."""
    forced, found = Growing(row, tokens[: max(1, len(tokens) - _PROBE_STEPS + 1)], len(tokens) + 1), []
    for _, states in own_cache(model, [forced], 1):
        found.append(states)
        forced.finished, forced.tokens = forced.tokens == tokens, tokens[: len(forced.tokens) + 1]
    return torch.cat(found)
