"""`Store` shows what its manual describes and nothing else, and can do all that the commands can."""

import re
from pathlib import Path

import pytest

from artifactstore import Store
from manifests.errors import BadInputError, NotApprovedError
from tests.support.keys import key_at
from tests.support.stored import add_files

DOCS = Path(__file__).parents[2] / "docs"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_public_name_is_in_the_manual(store):
    rows = [line for line in (DOCS / "reference" / "python-api.md").read_text().splitlines() if line.startswith("| `")]
    documented = {name for row in rows for name in re.findall(r"`([\w.]+)", row.split(" | ")[0])}

    assert public(store) - {"keys"} | {f"keys.{name}" for name in public(store.keys)} == documented


def test_specs_are_listed_with_their_results_and_logs(lab):
    finished, waiting = lab.approved(name="first", rows=2), lab.prepare()
    result = lab.store.eval(finished).artifact.digest

    assert {each.digest: each.result for each in lab.store.ls(kind="spec")} == {
        finished.digest: result,
        waiting.digest: None,
    }
    assert [log.outcome for log in lab.store.logs(finished)] == ["done"]


def test_trust_is_managed_from_python(lab):
    document, lead = lab.prepare(), key_at("lead").public
    lab.store.keys.add("lead.pub", name="lead")
    lab.store.keys.add(lab.store.keys.own().public.openssh, ["runner"])
    lab.store.keys.separate = True

    assert lab.store.keys.trusted()[0] == (lead.openssh, lead.fingerprint, ("approver",), "lead")
    assert lab.store.keys.separate
    with pytest.raises(NotApprovedError, match="not a trusted approver"):
        lab.store.approve(document)
    assert lab.store.approve(document, key="lead")
    lab.store.keys.remove("lead")
    assert lab.store.status(document).state == "unapproved"


@pytest.mark.parametrize("roles", [[], ["owner"], "runner"])
def test_a_wrong_role_never_reaches_the_trust_log(store, roles):
    with pytest.raises(BadInputError, match="not a list of roles"):
        store.keys.add(store.keys.own().public.openssh, roles)

    assert store.keys.trusted() == []


def test_an_approver_who_declines_signs_nothing_and_one_elsewhere_needs_no_store(lab, tmp_path):
    def decline(review):
        assert dict(review.fields)["Gate"] == "none"
        raise NotApprovedError("No")

    document = lab.prepare()
    with pytest.raises(NotApprovedError, match="No"):
        lab.store.approve(document, confirm=decline)
    assert lab.store.keys.trusted() == []

    Store(tmp_path / "none", create=False).approve("spec.json", output="approval.json")

    assert lab.store.accept(document, "approval.json") and not (tmp_path / "none").exists()


def test_one_value_stands_for_a_list_of_one_and_never_for_its_characters(store):
    base, _ = (add_files(store, {"file": name.encode()}, name=name) for name in ("ab", "a"))
    Path("notes.txt").write_text("A row.")

    assert store.add("notes.txt", parents="ab").parents == (base.digest,)
    assert base.digest in store.slice("notes.txt", parents=base).parents
    store.push("ab", "./backup")
    assert Store("reader").pull("./backup", "ab").names == {"ab": base.digest}


@pytest.mark.parametrize("choice", [{"jobs": -1}, {"jobs": 0}, {"jobs": 1.5}, {"devices": 0}, {"devices": "0,1"}])
def test_a_wrong_choice_of_devices_is_named(lab, choice):
    with pytest.raises(BadInputError, match=f"`{next(iter(choice))}` is"):
        lab.store.eval(lab.approved(), **choice)
