"""The command line passes to each function what a Python caller would."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers import run

import demur
from demur.options import COMMANDS


@pytest.fixture
def parsed(monkeypatch):
    def parse(command, *words):
        calls = []

        def record(*positional, **keywords):
            calls.append((positional, keywords))
            return SimpleNamespace(summary=[], alarm=False)

        monkeypatch.setitem(vars(demur), command, record)
        monkeypatch.setattr("demur.apps.cli.main.keep_freed_memory", lambda: None)
        assert run(command, *words) == 0
        return calls[0]

    return parse


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_help(command, capsys):
    assert run(command, "--help") == 0
    assert COMMANDS[command].__doc__[:30] in capsys.readouterr().out


def test_flags_become_keywords(parsed):
    flags = "--backbone A B C --no-images --column image=File --label-map a=b --set seed=1 --out o"
    keywords = parsed("screen", "c.csv", *flags.split())[1]
    expected = {
        "backbone": ["A", "B", "C"],
        "images": False,
        "columns": {"image": "File"},
        "label_map": {"a": "b"},
        "overrides": ["seed=1"],
        "recipe": "fast",
        "positive": None,
    }
    assert {name: keywords[name] for name in expected} == expected


def test_predict_takes_several_inputs_and_a_box(parsed):
    positional, keywords = parsed("predict", "m", "a.png", "b.png", "--box", "1,2,3,4.5", "--out", "o.csv")
    assert list(map(str, positional)) == ["m", "a.png", "b.png"] and keywords["box"] == [1, 2, 3, 4.5]


def test_interrupted_training_says_how_to_carry_on(monkeypatch, capsys):
    monkeypatch.setitem(vars(demur), "train", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr("demur.apps.cli.main.keep_freed_memory", lambda: None)
    assert run("train", "c.csv", "--out", "o") == 130 and "same command again" in capsys.readouterr().err


def test_the_token_may_come_from_the_environment(parsed, monkeypatch):
    monkeypatch.setenv("DEMUR_TOKEN", "secret")
    assert parsed("serve", "m")[1]["token"] == "secret"


def test_an_error_names_the_option_as_its_user_wrote_it(tmp_path, capsys):
    assert run("audit", "c.csv", "--class-level", "-1", "--out", tmp_path) == 2
    assert "--class-level takes a whole number from 0, not -1" in capsys.readouterr().err
    with pytest.raises(demur.DemurError, match="audit: class_level takes a whole number from 0, not -1"):
        demur.audit("c.csv", tmp_path, class_level=-1)


@pytest.mark.parametrize(
    ("name", "slow"), [("__version__", {"numpy", "pydantic"}), ("predict", {"matplotlib", "scipy.stats", "torch"})]
)
def test_starting_imports_nothing_slow_that_it_does_not_need(name, slow):
    program = f"import sys, demur.apps.cli.main; demur.{name}; print(*sys.modules)"
    assert not slow & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
