"""How a report opens, how its charts are named, and what is said while a slow step runs."""

import re
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from demur import progress
from demur.data.policy import PolicySettings
from demur.report import figures
from demur.report.findings.performance import rates
from demur.report.page import Chart, Report, Section, write_report
from demur.report.text import Verdict, opening_and_rest
from demur.report.verdicts import policy_verdicts
from demur.stats.policy import Scored, fit_policy


def verdicts(statuses):
    return [Verdict(status, f"Finding {number}.") for number, status in enumerate(statuses.split())]


@pytest.mark.parametrize(
    ("statuses", "opening"),
    [
        ("info holds", [0, 1]),
        ("info holds holds closed info info", [0, 1, 2, 3, 4]),
        ("info holds holds closed info info fails", [0, 1, 2, 3, 6]),
        ("fails fails fails fails fails fails info holds", [0, 1, 2, 3, 6]),
    ],
)
def test_a_report_opens_with_at_most_five_verdicts_that_keep_its_failures_and_its_headline(statuses, opening):
    every = verdicts(statuses)
    first, rest = opening_and_rest(every)
    assert first == [every[at] for at in opening] and sorted(first + rest) == sorted(every)


def test_the_other_verdicts_follow_and_the_opening_counts_their_failures(tmp_path):
    every = verdicts("fails " * 6 + "info holds")
    write_report(Report("Title", "subject", every, [Section("First", ["Text."])]), [], tmp_path)
    opening, rest = (tmp_path / "report.html").read_text().split("<nav>")
    assert re.findall(r"Finding (\d)", opening) == list("01236") and re.findall(r"Finding (\d)", rest) == list("457")
    assert "3 further findings" in opening and "2 more failures" in opening


@pytest.mark.draws
def test_two_charts_of_one_name_each_show_their_own_figure(tmp_path):
    charts = [Chart("sites", "", partial(figures.flow, [("review", "All", count, 1)])) for count in (1, 9)]
    write_report(
        Report("Title", "subject", [], [Section(own, [chart]) for own, chart in zip("AB", charts, strict=True)]),
        [],
        tmp_path,
    )
    assert len(set(re.findall(r'<img src="([^"]+)"', (tmp_path / "report.html").read_text()))) == 2
    assert len({file.read_bytes() for file in (tmp_path / "figures").glob("*.png")}) == 2


def test_the_innermost_slow_step_breaks_a_silence(monkeypatch):
    said, heard = [], threading.Semaphore(0)
    monkeypatch.setattr(progress, "_SHORTEST_SILENCE", 0.01)
    monkeypatch.setattr(progress, "say", lambda text: (said.append(text), heard.release()))

    def wait_for(pattern):
        while not (said and re.match(pattern, said[-1])):
            assert heard.acquire(timeout=30), pattern

    of_other_tests = set(progress._steps)
    with progress.working("Studying"):
        for item in progress.track(range(3), "Reading", 3):
            wait_for(f"Reading: {item}/3, about" if item else r"Reading: \d+ s so far")
        wait_for("Studying")
    assert set(progress._steps) <= of_other_tests


def test_a_target_that_is_clearly_missed_on_held_out_cases_is_a_failure():
    label = np.arange(200) % 2 == 1
    policy = fit_policy(Scored.of_patients(label, label * 0.8 + 0.1), PolicySettings(kind="empirical"), "exact")

    def rule_out(missed):
        seen = rates(label, np.where(label & (np.arange(200) >= 2 * missed), "rule_in", "rule_out"))
        return policy_verdicts(SimpleNamespace(policy=policy), SimpleNamespace(by_case=seen, by_patient=seen), "here")[
            0
        ]

    assert rule_out(2).status == "info"
    assert rule_out(12).status == "fails" and "wrong for 12 of 100 patients" in rule_out(12).text
