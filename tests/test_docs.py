"""The manual's commands run as written, on the real DINOv2."""

import json
import re
import shlex
import shutil

import pandas as pd
import pytest
from helpers import ROOT, TINY, TINY_FINDER, flags, run
from servers import Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert "synthetic" in (tmp_path / "demo/train/report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '[- ]')}$", target.read_text(), re.M | re.I), anchor


@pytest.mark.slow
def test_the_readmes_commands_run_as_written(phantoms, like_phantoms, shifted_phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in ((phantoms, "cohort.csv"), (shifted_phantoms, "other-site.csv")):
        shutil.copytree(source.parent / "images", "images", dirs_exist_ok=True)
        shutil.copy(source, name)
    shutil.copytree(like_phantoms.parent / "images", "new-cases")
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
    assert pd.read_csv("triage.csv").probability.notna().sum() == len(pd.read_csv(like_phantoms))
