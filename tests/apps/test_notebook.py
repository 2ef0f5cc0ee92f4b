"""The Python API, as a notebook user expects it."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import calibrated
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import demur

EDGES = ["xmin", "ymin", "xmax", "ymax"]


def test_a_dataframe_serves_as_its_saved_table_does(model, rows, tmp_path):
    rows = rows[:8].assign(label=rows.label == "malignant", patient=[7, 7, None, 8, 9, 10, 11, 12], id=list("abcdefgh"))
    rows.astype({"label": int}).to_csv(tmp_path / "m.csv", index=False)
    found = model.predict(rows.set_index("id"))
    pd.testing.assert_frame_equal(found, model.predict(tmp_path / "m.csv"))
    assert found.patient[:3].tolist() == ["7", "7", ""] and found.label.tolist() == rows.label.astype(int).tolist()


def test_a_cohort_serves_as_its_dataframe_does(model, rows):
    cohort = demur.read_cohort(rows[:6].rename(columns={"image": "scan"}), columns={"image": "scan"})
    assert isinstance(cohort, demur.Cohort) and len(cohort) == 6
    pd.testing.assert_frame_equal(model.predict(cohort), model.predict(rows[:6]))


def test_a_result_holds_its_predictions_when_the_file_is_gone(model, rows, tmp_path):
    result = demur.predict(model, rows[:3], rows[3:6], out=tmp_path / "p.csv")
    written = pd.read_csv(result.out, converters={"probability": float})
    result.out.unlink()
    table = result.predictions
    assert list(table) == list(written) and table.probability.tolist() == written.probability.tolist()
    assert table.label.dtype == "Int64" and table.index.tolist() == list(range(6))


def test_answers_keep_their_rows_index_and_a_box_its_names(model, rows):
    shuffled = rows[:6].sort_values("xmin")
    assert shuffled.assign(answered=model.predict(shuffled).image).eval("image == answered").all()
    by_name = model.predict(rows.image[0], box=rows.loc[0, EDGES[::-1]])
    assert by_name.probability[0] == model.predict(rows.iloc[0]).probability[0]


def test_arrays_and_pil_images_give_their_files_answer(model, rows):
    image, box = Image.open(rows.image[0]), rows.loc[0, EDGES]
    grey, expected = np.asarray(image), model.predict(rows.image[0], box=box).probability[0]
    forms = (
        image,
        image.convert("RGBA"),
        grey,
        grey[..., None],
        np.dstack([grey] * 3),
        grey / 255,
        grey * 1.0,
        grey * np.uint16(257),
    )
    assert [model.predict(form, box=box).probability[0] for form in forms] == [expected] * len(forms)
    for several in ([image, grey], np.stack([grey[..., None]] * 2)):
        assert model.predict(several, cropped=True).id.tolist() == ["image-1", "image-2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, out: model.predict(np.zeros((3, 64, 64))), "shape"),
        (lambda model, out: model.predict(np.full((64, 64), -1.5)), "before any normalisation"),
        (lambda model, out: model.predict(np.full((64, 64), np.nan)), "floats from nan"),
        (lambda model, out: model.predict(7), "not of type int"),
        (lambda model, out: model.predict("a.png", box="1,2,3,4"), "box takes four numbers"),
        (lambda model, out: model.predict(pd.DataFrame({"file": ["a"]})), "no image column"),
        (lambda model, out: demur.train("a.csv", out, recipie="fast"), "no argument recipie"),
        (lambda model, out: demur.train("a.csv"), "missing a required argument: 'out'"),
        (lambda model, out: demur.train(None, out), "cohort takes a path, a DataFrame"),
        (lambda model, out: demur.train("a.csv", out, overrides=3), "overrides takes"),
        (lambda model, out: demur.evaluate(model, "a.csv", out, columns=["image"]), "columns takes a dict"),
        (lambda model, out: demur.evaluate(3, "a.csv", out), "model takes"),
        (lambda model, out: demur.assess("a.csv", out, independent="no"), "True or False"),
        (lambda model, out: model.predict("a.png", box=pd.Series({"x": 1, "y": 1, "w": 9, "h": 9})), "needs xmin"),
        (lambda model, out: demur.TriagePolicy(independent="no").fit([0.1], [0]), "True or False"),
        (lambda model, out: demur.TriagePolicy().fit([0.1, 0.2], [0, 1], [None, np.nan]), "values is missing"),
        (lambda model, out: demur.TriagePolicy(positive=0).fit([[0.1, 0.9]], [0]), "Which of the two columns"),
        (lambda model, out: demur.TriagePolicy().fit(pd.Series([0.1, 0.2]), pd.Series([0, 1])[::-1]), "Align them"),
        (lambda model, out: demur.load(None), "path takes"),
        (lambda model, out: demur.serve(model, port=70000), "port takes"),
        (lambda model, out: demur.TriagePolicy(rule_out_target=99).fit([0.1], [0]), "target is 99"),
        (lambda model, out: demur.TriagePolicy().fit([0.1, 2], [0, 1]), "outside 0 to 1"),
        (lambda model, out: demur.TriagePolicy().fit([0.1, 0.2], [0]), "there are 2 probabilities"),
        (lambda model, out: demur.TriagePolicy().fit([0.1, 0.2], [0, None]), "label is empty"),
        (lambda model, out: demur.TriagePolicy().fit([0.1, 0.2], ["a", "b"]), "Which class is positive"),
    ],
)
def test_bad_arguments_raise_our_error(model, tmp_path, call, message):
    with pytest.raises(demur.DemurError, match=message):
        call(model, tmp_path)


def test_results_show_themselves_as_text(model, tmp_path):
    shown = demur.Result(tmp_path, ["<b>cyst"], {"notices": ["<i>note"]})._repr_html_()
    assert "&lt;b&gt;cyst" in shown and "&lt;i&gt;note" in shown
    assert "Positive: malignant" in model._repr_html_()


def test_messages_can_be_silenced_and_are_still_kept(model, rows, capsys):
    with demur.quiet():
        table = model.predict(rows.image[0])
    assert capsys.readouterr() == ("", "") and "no box" in table.attrs["notices"][-1]
    model.predict(rows.image[0])
    assert "no box" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(set(demur.__all__) - {"__version__", "Cohort", "DemurError"}))
def test_every_public_parameter_is_documented(name):
    public = getattr(demur, name)
    text = f"{public.__doc__} {public.__init__.__doc__}"
    assert [own for own in inspect.signature(public).parameters if own[0] != "_" and f"{own}: " not in text] == []


def test_the_estimator_gives_the_thresholds_of_assess(tmp_path):
    (label, probability), patient = calibrated(3000, spread=4), np.arange(3000) // 2
    policy = clone(demur.TriagePolicy(independent=True).set_params(rule_out_target=0.98))
    with pytest.raises(NotFittedError):
        policy.predict([0.5])
    policy.fit(np.column_stack([1 - probability, probability]), label, groups=patient)
    table = pd.DataFrame({"label": label, "probability": probability, "patient": patient})
    assessed = demur.assess(table, tmp_path, independent=True, overrides={"policy.rule_out.target": 0.98})
    assert policy.policy_.model_dump() == assessed.findings["policy"] and policy.evidence_ == "exact"
    low, high = policy.rule_out_threshold_, policy.rule_in_threshold_
    tiers = pickle.loads(pickle.dumps(policy)).predict([low - 1e-9, low, high, np.nan])
    assert tiers.tolist() == ["rule_out", "review", "rule_in", "review"]
    assert policy.get_params()["rule_out_target"] == 0.98 and not hasattr(clone(policy), "policy_")


def test_the_estimator_says_why_a_tier_is_closed():
    policy = demur.TriagePolicy().fit([0.1, 0.2, 0.9], ["benign", "benign", "malignant"])
    assert policy.rule_out_threshold_ is None and "299 positive patients" in policy.summary_[0]
    assert set(policy.predict([0, 1])) == {"review"}


def test_a_masked_score_goes_to_review():
    label, probability = calibrated(3000, spread=4)
    policy = demur.TriagePolicy().fit(probability, label)
    assert policy.predict(np.ma.array([0.0, 0.0], mask=[True, False])).tolist() == ["review", "rule_out"]
