"""What the engine checked reaches every reader of the result, whatever the evaluator passes on."""

import pytest

from artifactstore.checking import CellChecks
from tests.support.cli import in_this_process

CHECKING = """

def compute(chunk, params, plain=compute):
    from artifactstore.checking import current_checks
    from manifests.result import Check

    row = chunk.rows[0].row
    current_checks().found.append(Check((row,), 3, 0, row * 1e-6, 1e-5, "float32", ("prefix tree",) if row else ()))
    return plain(chunk, params)
"""


def test_every_form_of_a_result_says_what_was_checked(lab):
    lab.plugin.write_text(lab.plugin.read_text() + CHECKING)
    sealed = lab.store.eval(lab.approved(models=["baseline"]))
    report = lab.store.report(sealed)

    (cell,) = sealed.to_json()["cells"]
    assert (list(cell["check"]["rows"]), cell["check"]["worst_error"]) == ([0, 2], 2e-6)
    for form in (in_this_process("result", "spec.json").output, report.markdown(), report.html()):
        assert "error is 2.0e-06 in float32. Computed again without: prefix tree." in " ".join(form.split())


def test_what_a_failed_chunk_checked_is_checked_again():
    def fail():
        checks.coverage["a path"] = "checked"
        raise MemoryError

    checks = CellChecks()
    with pytest.raises(MemoryError):
        checks.compute(fail)

    assert not checks.coverage
