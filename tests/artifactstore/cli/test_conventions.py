"""What holds for every command: the streams, the errors, Ctrl-C, and text that fits a terminal."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from artifactstore.cli import dispatch, progress
from artifactstore.cli.app import App
from artifactstore.recipes.recipe import read_recipe
from artifactstore.recipes.starter import starter_recipe
from artifactstore.specs.registry import load_evaluator
from artifactstore.terminal import fitted
from tests.support.cli import ARTSTORE, artstore, on_a_terminal

EVALUATORS = ["activations", "chess", "drift", "generate", "marker", "matched-nll", "pass-at-k"]
STEERING = "\x1b[31m[bold]x\x07\nerror: forged"


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("NO_COLOR", raising=False)


def after(prelude, *arguments):
    """Run the command in a process that has first run `prelude`."""
    script = f"{prelude}\nfrom artifactstore.cli.main import main\nmain()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)


def test_help_fits_the_terminal_and_imports_nothing_heavy():
    done = after("import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))", "--help")

    heavy = {"torch", "transformers", "numpy", "pyarrow", "rich", "cryptography", "huggingface_hub", "matplotlib"}
    imported = set(done.stderr.split())
    assert "artifactstore.cli.share" in imported
    assert not heavy & imported
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.parametrize("arguments", [["prepar"], ["ls", "--knd"], ["show"], ["show", "nothing"]])
def test_with_json_every_error_is_json(arguments):
    done = artstore(*arguments, "--json", code=2)

    error = json.loads(done.stderr)
    assert (done.stdout, error["code"]) == ("", 2)
    assert error["error"] and error["hint"]


@pytest.mark.parametrize(
    ("arguments", "cause", "next_step"),
    [
        (["approve", "artstore.toml"], "is a recipe, not a spec", "artstore prepare artstore.toml"),
        (["approve", "baseline"], "is a folder", "artstore prepare"),
        (["prepare", "baseline"], "is a folder, not a recipe", "artstore init"),
        (["prepare", "spec.json"], "is not a recipe", "artstore approve"),
        (["approve", "spec.json", "-o", "absent/approval.json"], "There is no folder absent", "Make it"),
        (["add", "https://huggingface.co/a/b"], "https://huggingface.co/a/b does not exist", "hf://"),
    ],
)
def test_a_usual_mistake_names_its_cause_and_the_next_step(lab, arguments, cause, next_step):
    lab.prepare()

    error, hint = artstore(*arguments, code=2).stderr.splitlines()

    assert cause in error
    assert next_step in hint


def test_adding_what_is_not_there_makes_no_store():
    artstore("add", "absent", code=2)

    assert not Path(".artstore").exists()


def test_a_closed_pipe_or_a_closed_stdin_gives_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(f"'{ARTSTORE}' keys <&-", shell=True, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)

    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("module", ["msgspec", "click", "artifactstore.cli.browse"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_is_reported_like_any_other(module, stop):
    prelude = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, details: event == "exec" and {module.replace(".", "/")!r} in details[0].co_filename
                 and os.kill(os.getpid(), {stop:d}))
"""
    done = after(prelude, "ls", "--json")

    assert done.returncode == json.loads(done.stderr)["code"] == 128 + stop


def test_an_interrupt_that_a_library_turned_into_its_own_error_is_still_an_interrupt():
    disguised = ImportError("numpy failed to import")
    assert dispatch._explain(disguised, App()) is None

    disguised.__context__ = KeyboardInterrupt()
    assert dispatch._explain(disguised, App())[2] == 130


def test_a_read_only_store_is_called_that(store, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    app = App()

    def explained(file):
        return dispatch._explain(OSError(errno.EACCES, "Permission denied", str(file)), app)[0]

    assert "is read-only for you" in explained(store.root / "leases" / "writer")
    assert explained("report.html") == "report.html: Permission denied"


def test_what_was_done_is_reported_although_a_later_recipe_fails(lab):
    lab.write_recipe()
    lab.write_recipe(name="wrong", params={"no_such": 1})

    assert "Wrote spec.json" in artstore("prepare", "artstore.toml", "wrong.toml", code=2).stdout


def test_declining_on_a_terminal_approves_nothing(lab, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    document = lab.prepare()

    code, shown = on_a_terminal("approve", "spec.json", typed="\n")

    assert (code, lab.store.status(document).state) == (4, "unapproved")
    assert "Approve this spec? [y/N]" in shown
    assert "\x1b" not in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_yes_from_a_pipe_approves_nothing(lab):
    document = lab.prepare()

    done = artstore("approve", "spec.json", code=2, stdin=None, input="y\n")

    assert "--yes" in done.stderr
    assert lab.store.status(document).state == "unapproved"


def test_a_spec_cannot_hide_its_code_from_the_approver(lab):
    lab.prepare()
    spec = json.loads(Path("spec.json").read_text())
    spec["models"][0]["description"] = STEERING
    spec["models"][0]["weights"]["loader"] = {"function": "build", "source": "harm()  # \x1b[2K\rharmless()"}
    Path("spec.json").write_text(json.dumps(spec))

    shown = artstore("approve", "spec.json", "--yes", "-o", "approval.json").stdout

    assert r"  | harm()  # \x1b[2K\rharmless()" in shown
    assert r"\x1b[31m[bold]x\x07\nerror:" in shown


def test_an_error_is_wrapped_on_a_terminal_and_whole_in_a_pipe(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    piped = artstore("ls", code=2).stderr
    _, shown = on_a_terminal("ls")

    assert len(piped.splitlines()) == 2 < len(shown.splitlines())
    assert shown.split() == piped.split()


def test_wrapping_hangs_under_the_last_column_and_splits_no_command():
    command = "artstore keys add --approver 'ssh-ed25519 " + "A" * 68 + "'"

    assert fitted(f"hint: The owner runs: {command}").splitlines() == ["hint: The owner runs:", f"      {command}"]
    assert fitted("ok  spec  " + "word " * 15).splitlines()[1] == "          word"


def test_users_text_cannot_steer_the_terminal(capsys):
    app = App()
    app.report(None, lambda: [STEERING])
    app.say(STEERING)
    app.complain(STEERING, STEERING, 1)

    printed = "".join(capsys.readouterr())
    assert printed.count(r"\x1b[31m[bold]x\x07") == 4
    assert "\nerror: forged" not in printed


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_in_a_log_is_plain_lines_unless_quiet(monkeypatch, capsys, quiet):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.01)

    with progress.display_for(App(quiet=quiet))("Hashing \x07", 4, "files") as advance:
        advance(1)
        time.sleep(0.5)

    printed = capsys.readouterr()
    assert (printed.out, printed.err.splitlines()[-1:]) == ("", [] if quiet else [r"Hashing \x07: 25%"])


def test_a_result_with_long_names_still_fits_and_gives_its_interval(lab):
    lab.store.eval(lab.approved(models=("baseline", "a" * 40, "b" * 40)))

    lines = artstore("result", "spec.json").stdout.splitlines()

    assert max(map(len, lines)) <= 80
    assert sum("95% interval" in line for line in lines) == 2


def test_removing_a_spec_says_that_its_result_goes_too(lab):
    lab.store.eval(lab.approved())

    assert "with its result" in artstore("rm", "spec.json", "--dry-run").stdout
    assert "with its result" in artstore("rm", "spec.json").stdout


@pytest.mark.parametrize("name", EVALUATORS)
def test_a_starter_recipe_parses_and_shows_the_true_defaults(name):
    text = starter_recipe(name)
    Path("artstore.toml").write_text(text)
    recipe, params = read_recipe(Path("artstore.toml")), load_evaluator(name).Params
    optional = text.partition("\n[params]\n")[2].partition("\n[limits]\n")[0].splitlines()
    shown = tomllib.loads("\n".join(line[2:] for line in optional if line.startswith("# ") and "…" not in line))

    assert recipe.evaluator == name
    assert shown
    assert recipe.source.convert(recipe.params | shown, params) == recipe.source.convert(recipe.params, params)
