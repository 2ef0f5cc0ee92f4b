"""The word that stands in for "case"."""

import pytest

from demur.report.figures import flow
from demur.report.page import Chart, Report, Section
from demur.report.units import UnitWords


@pytest.mark.parametrize(
    ("unit", "text", "reworded"),
    [
        ("image", "A case is one of 9 cases.", "A case is one of 9 cases."),
        ("exam", "Cases count. A case is one of 9 cases.", "Exams count. An exam is one of 9 exams."),
        ("exam", "One case for each patient.", "One exam for each patient."),
        ("patient", "One case for each patient. Of 9 cases.", "One case for each patient. Of 9 patients."),
        ("exam", "9 cases of Old cases, new-cases and cases.csv.", "9 exams of Old cases, new-cases and cases.csv."),
    ],
)
def test_cases_become_the_unit_and_names_stay(unit, text, reworded):
    assert UnitWords(unit, ["Old cases", "cases"]).text(text) == reworded


def test_a_charts_axes_name_the_unit():
    chart = Chart("flow", "Each step takes cases.", lambda: flow([("review", "Review", 2, 3)]))
    report = UnitWords("exam").report(Report("Title", "Subject", [], [Section("Flow", [chart])]))
    assert report.sections[0].blocks[0].draw().axes[0].get_xlabel() == "Exams"
