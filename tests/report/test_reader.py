"""The model beside a reader."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import demur
from demur.errors import InputError

LENIENT = {"policy.rule_out.target": 0.85, "policy.rule_out.ceiling": 0.3}
GRADES = np.array(["2", "3", "4a", "4b", "4c", "5"])


def cohort(model_noise, reader_noise, cases=600):
    rng = np.random.default_rng(3)
    signal = rng.normal(0, 3, cases)
    grade = np.digitize(signal + rng.normal(0, reader_noise, cases), [-4, -2, 0, 2, 4])
    return pd.DataFrame(
        {
            "label": (rng.random(cases) < expit(signal)).astype(int),
            "probability": expit((signal + rng.normal(0, model_noise, cases)) / (1 + model_noise / 2)),
            "birads": GRADES[grade],
            "age": rng.integers(30, 80, cases),
        }
    )


def compared(table, out, **options):
    return demur.assess(table, out, overrides=LENIENT, **{"compare": "birads", "compare_from": "4a"} | options)


def test_a_model_that_loses_to_the_reader_says_so_first_with_the_counts(tmp_path):
    table = cohort(model_noise=3, reader_noise=0.3)
    result = compared(table, tmp_path)
    ill, reader = table.label == 1, table.birads >= "4"
    model = result.predictions.tier != "rule_out"
    strategies = result.findings["comparisons"]["birads"]["reader"]["strategies"]
    for name, acts in {"reader": reader, "model": model, "both": reader & model}.items():
        assert (strategies[name]["missed"], strategies[name]["spared"]) == (sum(ill & ~acts), sum(~ill & ~acts))
    assert result.summary[0].startswith("The model is worse than the reader (birads, acting from 4a)")
    assert f"miss {sum(ill & ~model) - sum(ill & ~reader)} more" in result.summary[0]
    assert any(line.startswith("The image adds nothing of use to birads") for line in result.summary)


def test_a_better_model_adds_to_the_reader_and_to_age(tmp_path):
    result = compared(cohort(model_noise=0, reader_noise=4), tmp_path, compare=["birads", "age"])
    assert [own["columns"] for own in result.findings["added_value"]] == [["birads"], ["age"], ["birads", "age"]]
    assert any(line.startswith("The image adds to birads and age") for line in result.summary)
    assert result.findings["comparisons"]["age"]["reader"] is None


def test_grades_as_people_type_them_give_the_same_answer(tmp_path):
    table = cohort(1, 1, cases=200)
    typed = table.assign(birads=[f"BI-RADS {grade.upper()} " for grade in table.birads])
    clean, untidy = compared(table, tmp_path / "a"), compared(typed, tmp_path / "b", compare_from="4")
    first, second = (own.findings["comparisons"]["birads"] for own in (clean, untidy))
    assert first["reader"]["strategies"] == second["reader"]["strategies"] and first["other"] == second["other"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"4a": "4"}, {"compare_from": "4b"}, "on neither side of it"),
        ({}, {"compare_from": "6"}, "no case has so high a value"),
        ({}, {"compare": None}, "needs the reader's column too"),
        ({"3": "probably benign"}, {}, "has no order"),
    ],
)
def test_a_doubtful_grade_is_refused(change, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compared(cohort(1, 1, cases=100).replace({"birads": change}), tmp_path, **options)


def test_an_incomplete_grade_is_left_out_and_a_code_is_refused(tmp_path):
    table = cohort(1, 1, cases=200)
    table.loc[:9, "birads"] = "0"
    assert compared(table, tmp_path / "zero").findings["comparisons"]["birads"]["left_out"] == 10
    coded = table.assign(birads=table.birads.str[0].replace("0", "99"))
    with pytest.raises(InputError, match="99 looks like a code"):
        compared(coded, tmp_path / "coded")


def test_a_model_that_wins_overall_is_not_called_better_if_it_loses_at_a_site_or_spares_none(tmp_path):
    table = pd.concat([cohort(0, 6, cases=900).assign(at="a"), cohort(4, 0.1, cases=250).assign(at="b")])
    summary = compared(table, tmp_path / "sites", site="at").summary
    assert summary[0].startswith("At b, the model ranks worse than birads")
    closed = demur.assess(cohort(0, 6, cases=200), tmp_path / "closed", compare="birads", compare_from="4a").summary
    assert any("ranks cases better" in line for line in closed)
    assert not any(line.startswith("The model is better") for line in [*summary, *closed])
