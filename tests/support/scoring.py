"""Token rows, and their losses by the plainest loop there is, for checking evaluators in one process."""

import numpy as np
import pyarrow as pa
import torch

from artifactstore.checking import CellChecks, check_in
from artifactstore.plugin import Chunk
from artifactstore.token_table import TokenRow, to_table
from tests.support.tiny_models import VOCABULARY


def token_row(number, tokens, first_target=1, group=None, spans=None, size=None):
    spans = spans or ((first_target, len(tokens)),)
    return TokenRow(number, f"r{number}", group, np.array(tokens, np.int32), spans, size)


def mixed_rows(seed=0, vocabulary=VOCABULARY):
    """Short and long rows, nested prefixes, a duplicate, a row inside another, and id 0 as a real token."""
    random = np.random.default_rng(seed)

    def draw(length):
        return random.integers(vocabulary, size=length).tolist()

    system, question = draw(40), draw(9)
    long = draw(120)
    rows = [(draw(length), 1) for length in (2, 3, 17, 70)]
    rows += [(long, 1), (long, 100), (long[:30], 1), ([0, 0, 5, 0, 0], 1)]
    rows += [(system + draw(length), 42) for length in (3, 30, 12)]
    rows += [(system + question + draw(length), 49) for length in (1, 20)]
    return [token_row(number, tokens, first) for number, (tokens, first) in enumerate(rows)]


def chunk_of(rows, *models, device="cpu", advance=lambda tokens: None):
    return Chunk(to_table(rows), device, advance, lambda: models)


def checked(work, *arguments, cell=None, **options):
    """What `work` returns as one chunk of a cell, and the check that the chunk would be saved with."""
    returned = []
    table = (cell or CellChecks()).compute(lambda: returned.append(work(*arguments, **options)) or pa.table({}))
    return returned[0], check_in(table)


def plain_scores(model, rows):
    """Each row's summed loss and its count of targets that are the argmax, one row at a time."""
    losses, correct = [], []
    for row in rows:
        ids = torch.tensor(row.tokens, dtype=torch.long)
        with torch.no_grad():
            output = model(ids[None, :-1])
        logits = getattr(output, "logits", output)[0].float()
        scored = torch.cat([torch.arange(start, end) for start, end in row.spans])
        losses.append(-logits.log_softmax(-1)[scored - 1, ids[scored]].double().sum().item())
        correct.append(int((logits[scored - 1].argmax(-1) == ids[scored]).sum()))
    return losses, correct


def engine_scores(files, rows, dtype="float32", context=128, stride=None, **chunk):
    """The same two lists from matched-nll, and the path that it took."""
    from evaluators import matched_nll
    from evaluators.nll.scoring import ChunkFacts

    params = matched_nll.Params(dtype=dtype, context=context, stride=stride or context)
    table = matched_nll.compute(chunk_of(rows, files, **chunk), params)
    return table["loss"].to_pylist(), table["correct"].to_pylist(), ChunkFacts.of(table).path


def records(rows):
    """Token rows as the lines of a data file."""
    return [{"tokens": row.tokens.tolist(), "answer_start": row.spans[0][0]} for row in rows]
