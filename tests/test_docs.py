"""The manual's examples run as written, and all that it names exists."""

import ast
import inspect
import json
import os
import re
import shlex

import pandas as pd
import pytest
from helpers import ROOT, TINY, TINY_FINDER, flags, run
from servers import Server

import demur
from demur.arguments import declared
from demur.data.recipe import Recipe
from demur.errors import flag
from demur.io.phantoms import SECOND_SCANNER, write_exams
from demur.options import COMMANDS
from demur.studies.benchmark.suite import Suite

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES if page.name not in ("upgrading.md", "contributing.md")]
FLAGS = {name: {"--help", *map(flag, declared(record))} for name, record in COMMANDS.items()}
ALL_FLAGS = set().union(*FLAGS.values())
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.slow
@pytest.mark.usefixtures("dinov2_file")
def test_the_demo_the_tutorial_and_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for block in blocks("sh") for line in block.splitlines() if line.startswith(("demur ", "python -c"))]
    for line in dict.fromkeys(sorted(lines, key=lambda line: not line.startswith("demur demo"))):
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            exec(words[1], {})
        else:
            assert run(*words) == (3 if "exits with 3" in line else 0), line
    for block in blocks("python"):
        exec(block, {})
    external, site = (
        json.loads((tmp_path / f"demo/{name}/metrics.json").read_text()) for name in ("evaluate", "adapt")
    )
    assert set(pd.read_csv("demo/predictions.csv").tier) == {"rule_out", "review", "rule_in"}
    assert external["calibration"]["verdict"] == external["verdicts"]["rule_in"]["verdict"] == "fails"
    assert not site["closed"] and site["metrics"]["ece"]["value"] < 0.07
    assert set(pd.read_csv("demo/train/predictions.csv").tier) == {"rule_out", "review", "rule_in"}
    patients = pd.read_csv("demo/patients.csv")
    assert len(patients) == 12 and patients.images.min() > 1 and {"rule_out", "rule_in"} <= set(patients.tier)
    answers = pd.read_csv("answers.csv")
    assert len(answers) == 12 and "no_certificate" not in set(answers.reason)
    assert "synthetic" in (tmp_path / "demo/train/report.html").read_text()


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), anchor


@pytest.mark.slow
def test_the_readmes_commands_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohorts = {
        "cohort.csv": pd.read_csv(write_exams(tmp_path, 120)),
        "other-site.csv": pd.read_csv(write_exams(tmp_path, 60, SECOND_SCANNER, seed=2)),
    }
    for name, rows in cohorts.items():
        rows.assign(exam=rows.patient).convert_dtypes().to_csv(name, index=False)
    for row in pd.read_csv(write_exams(tmp_path / "new", 10, seed=5)).itertuples():
        image = tmp_path / "new" / row.image
        os.renames(image, tmp_path / "new-exams" / row.patient / image.name)
    lines = re.findall(r"^    demur (.*)$", (ROOT / "README.md").read_text(), re.M)
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {"audit", "train", "predict", "evaluate", "adapt", "serve"} <= {words[0] for words in commands}

    policy = {key: value for key, value in TINY.items() if key.startswith("policy.")}
    settings = {
        "audit": TINY,
        "train": TINY_FINDER | {"heads.loose_boxes": 0, "finder.epochs": 4, "finder.min_steps": 100, "folds": 2},
        "adapt": policy,
    }
    for words in commands:
        if words[0] == "serve":
            with Server(*words[1:]) as server:
                assert server.client.get(f"{server.address}/healthz").json() == {"status": "ok"}
        else:
            assert run(*words, *flags(settings.get(words[0], {}))) == 0, words

    for promised in ("audit/report.html", "run/report.html", "external/report.html", "site/model/model.json"):
        assert (tmp_path / promised).is_file()
    answers = pd.read_csv("answers.csv")
    assert len(answers) == 10 and answers.images.min() > 1 and "no_certificate" not in set(answers.reason)


def test_the_manual_is_under_twenty_thousand_words():
    assert sum(len(page.read_text().split()) for page in PAGES) < 20_000


def code_in(page):
    """Each line of the page's code blocks, and each span of code in its prose."""
    pieces = page.read_text().split("```")
    prose = "".join(pieces[::2])
    lines = [*"".join(pieces[1::2]).splitlines(), *re.findall(r"^    (.*)", prose, re.M)]
    return [code.strip() for code in (*lines, *re.findall(r"`([^`]+)`", prose))]


def dotted_keys(values):
    for name, value in values.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in dotted_keys(value))


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_flag_shown_exists_on_its_command(page):
    for code in code_in(page):
        if not re.search(r"\bdask (scheduler|worker)|job_extra_directives", code):
            command = re.match(r"(?:\$ )?(?:demur )?(\w*)", code)[1]
            assert set(FLAG.findall(code)) <= FLAGS.get(command, ALL_FLAGS | {"--version"}), code


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_public_name_and_keyword_shown_exists(page):
    text = page.read_text()
    assert set(re.findall(r"(?<![\w/.-])demur\.([A-Za-z_]+)", text)) - {"service"} <= set(demur.__all__)
    for name, arguments in re.findall(r"\bdemur\.(\w+)\(((?:[^()]|\([^()]*\))*)\)", text):
        keywords = re.findall(r"(\w+)=", re.sub(r'\([^()]*\)|"[^"]*"', "", arguments))
        assert set(keywords) <= set(inspect.signature(getattr(demur, name)).parameters), name


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_recipe_key_shown_exists(page):
    text, recipe = page.read_text().replace("TIER", "rule_in"), set(dotted_keys(Recipe().model_dump()))
    shown = set(re.findall(r"--set ([\w.]+)=", text)) - {"key", *Suite.model_fields}
    groups = r"crop|heads|finder|slides|expects|finetune|augment|wording|policy\.(?:rule_\w+|paper)"
    shown |= set(re.findall(rf'[`"]((?:{groups})\.[\w.]+)[`"=]', text))
    table = re.search(r"^\| Key \| Default \| Meaning \|\n((?:\|.*\n)+)", text, re.M)
    for row in table[1].splitlines() if table else ():
        keys = re.findall(r"`([\w.]+)`", row.split("|")[1])
        shown |= {keys[0].rpartition(".")[0] + key if key.startswith(".") else key for key in keys}
    assert {key for key in shown if not key.endswith(".py")} - recipe == set()


def texts_in(node):
    """Each string literal under `node`. An f-string is one text, with a blank for each value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "_" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    if not (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "command_line"):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
                yield from texts_in(child)


def test_only_the_command_line_spells_flags():
    """Other modules name an option through `demur.errors.option`, unless they offer a whole command to run."""
    package, whole_command = ROOT / "src/demur", re.compile(rf"\bdemur ({'|'.join(COMMANDS)})( \S*[^\s.,])+")
    spelt = [
        f"{path.relative_to(package)}: {found}"
        for path in sorted(package.rglob("*.py"))
        if path.parent.name != "cli" and path != package / "errors.py"
        for text in texts_in(ast.parse(path.read_text()))
        for found in FLAG.findall(whole_command.sub("", text))
        if found in ALL_FLAGS - {"--help"}
    ]
    assert not spelt, "\n".join(spelt)
