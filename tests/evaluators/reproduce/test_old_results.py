"""Results that artstore 0.1.0 sealed."""

import pytest

from artifactstore import Store
from tests.support import format_1
from tests.support.reproducing import findings_for


@pytest.mark.parametrize("evaluator", format_1.EVALUATORS)
def test_a_result_of_the_first_release_reproduces_but_for_its_intervals(tmp_path, evaluator):
    fixture = format_1.unpack(tmp_path)

    findings = findings_for(Store(fixture.store), str(fixture.work / f"{evaluator}.spec.json"), rows=40)

    assert findings.ok and findings.figures, findings
    assert all(cell.worst < 0.3 for cell in findings.cells)
