"""An exam's score, first on synthetic logits and embeddings, then from files to a certificate."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import empty_phantom, run
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import demur
from demur.data.case import CaseCheck, Part, View, ViewCheck
from demur.data.policy import PolicySettings, Scaling
from demur.errors import InputError
from demur.io.phantoms import write_empty_frames
from demur.model.aggregators import FOR_EXAMS
from demur.model.card import Scope
from demur.model.decide import Calibration, lesion_distances
from demur.model.exams import joined_case
from demur.model.scoring import Instance, ScoredCase
from demur.stats.chosen import Answers, Strata, fit_planned
from demur.stats.familiarity import Familiarity

WIDTH, EDGES = 200, ["xmin", "ymin", "xmax", "ymax"]
FAMILIARITY = Familiarity(np.zeros(WIDTH), np.eye(WIDTH) / np.sqrt(WIDTH))
SCOPE = Scope(unit="exam", aggregator=FOR_EXAMS, boxes="found", arithmetic="fp32")
CALIBRATION = Calibration(SCOPE, [1], [Scaling(scale=[1, 1], bias=[0, 0])], None)
LENIENT = {"policy.rule_out.target": 0.8, "policy.rule_in.metric": "specificity", "policy.rule_in.target": 0.8}


def frame(log_odds, lesion, view=0, far=1.0, problem=None, **fields):
    """Views of one lesion have a cosine of about 0.8, and other pairs of about 0."""
    shared, own = (np.random.default_rng(seed).normal(size=WIDTH) for seed in (lesion, (lesion, view + 1)))
    name, check = f"{lesion}-{view}.png", ViewCheck({problem: ""} if problem else {})
    shown = View(Path(name), part=Part("exam", name, name, ""))
    instance = Instance(shown, np.array([[0.0, log_odds]]), check=check)
    return ScoredCase(CaseCheck((check,)), [instance], far * (0.9 * shared + 0.44 * own)[None], "found", **fields)


def empty(number, far=1.0):
    return frame(3, 100 + number, far=far, no_lesion="no_lesion_found")


def answer(*frames):
    """The exam's log odds, why it is stopped under a cut-off of 1.3, and its deciding image."""
    exam = [joined_case(frames, "exam", FAMILIARITY)]
    measured = CALIBRATION.measure(exam, lesion_distances(exam, FAMILIARITY))
    return logit(CALIBRATION.members(measured.logits)[0, 0]), measured.stopped_by(1.3)[0], measured.region[0].image


def test_views_of_one_lesion_count_as_their_mean():
    assert answer(frame(-2, 1), frame(-1, 1, 1), frame(0, 1, 2))[0] == pytest.approx(-1)


def test_no_number_of_views_of_a_cyst_hides_a_cancer():
    few, many = (answer(frame(4, 2), *(frame(-4, 1, view) for view in range(count))) for count in (4, 40))
    assert few[0] == pytest.approx(many[0]) and many[0] > 2 and many[2] == "2-0.png"


def test_a_cancer_that_looks_like_the_cyst_is_not_merged_with_it():
    assert answer(frame(4, 1, 50), *(frame(-4, 1, view) for view in range(20)))[0] > 2


def test_a_stray_box_moves_the_score_less_than_a_maximum_would():
    assert -2 < answer(frame(1, 2), *(frame(-2, 1, view) for view in range(5)))[0] < 0


def test_order_repeats_and_frames_without_a_lesion_change_nothing():
    frames = [frame(-1, 1), frame(0.5, 1, 1), frame(1, 2)]
    untidy = [empty(0, far=1.6), frames[1], *frames[::-1], frames[1], frame(9, 3, problem="blank")]
    assert answer(*untidy) == answer(*frames) and answer(*frames)[1] == ""


def test_an_exam_with_nothing_found_ranks_lowest_and_may_get_a_tier():
    score, stopped, image = answer(empty(0), empty(1))
    assert score < answer(frame(-7, 1))[0] and (stopped, image) == ("", "")


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([frame(-3, 1), frame(0, 2, problem="unreadable")], "unreadable"),
        ([frame(0, 1, problem="blank")], "blank"),
        ([frame(-3, 1), frame(-3, 1, 1, far=1.6), frame(-3, 1, 2)], "unfamiliar"),
        ([frame(-3, 1), empty(0, far=3)], "unfamiliar"),
        ([empty(0, far=1.6), empty(1, far=1.6)], "unfamiliar"),
        ([frame(0, 1, objection="doppler"), empty(0)], "doppler"),
        ([frame(0, 1, objection="wrong_exam")], "wrong_exam"),
        ([frame(2, 1, objection="wrong_exam"), empty(0)], "wrong_exam"),
        ([frame(2, 1, objection="doppler"), frame(-3, 2)], "doppler"),
    ],
)
def test_what_may_hide_a_lesion_sends_the_exam_to_review(frames, reason):
    assert answer(*frames)[1] == reason


@pytest.mark.parametrize("objection", ["doppler", "wrong_exam"])
def test_frames_that_are_set_aside_play_no_part(objection):
    assert answer(frame(2, 1), frame(-9, 2, far=5, objection=objection)) == answer(frame(2, 1))


@pytest.fixture
def exams(like_phantoms, tmp_path):
    """Synthetic exams with no boxes: two phantoms of one class and an empty frame, with a label on the first row."""
    table, rng, rows = pd.read_csv(like_phantoms).sort_values("label"), np.random.default_rng(3), []
    for label, own in table.groupby("label"):
        for number, pair in enumerate(zip(own.image[::2], own.image[1::2], strict=False)):
            name = f"{label[0]}{number}"
            empty_phantom(rng).save(tmp_path / f"{name}.png")
            images = [*(like_phantoms.parent / image for image in pair), tmp_path / f"{name}.png"]
            rows += [(str(image), name, name, "" if place else label) for place, image in enumerate(images)]
    return pd.DataFrame(rows, columns=["image", "patient", "exam", "label"])


def test_an_exam_has_no_tier_until_adapt_earns_it_one(finder_model, exams, tmp_path):
    before = finder_model.predict(exams, per="exam")
    assert before.id.tolist() == exams.exam.unique().tolist() and set(before.images) == {3}
    assert set(before.reason) == {"no_certificate"} and before.probability.notna().all()
    assert "per='exam'" in " ".join(before.attrs["notices"])
    adapted = demur.adapt(finder_model, exams, tmp_path / "site", per="exam", overrides=LENIENT)
    assert adapted.findings["scope"]["unit"] == "exam" and adapted.findings["policy"]["units"] <= len(before)
    assert len(pd.read_csv(adapted.out / "image_predictions.csv")) == len(exams)
    site = demur.load(adapted.out / "model")
    after = site.predict(exams.sample(frac=1, random_state=0), per="exam").set_index("id").loc[before.id]
    threshold = site.card.certificate.policy.rule_in.threshold
    assert (after.tier == "rule_in").any() and (after.probability[after.tier == "rule_in"] >= threshold).all()
    assert after.deciding_image.tolist() == before.deciding_image.tolist()
    assert set(site.predict(exams[:6], per="patient").reason) == {"no_certificate"}
    assert not demur.monitor(site, exams, tmp_path / "watch", per="exam").alarm


def test_the_command_writes_exams_and_their_images(finder_model, exams, tmp_path):
    exams[:9].to_csv(tmp_path / "exams.csv", index=False)
    run("predict", finder_model.path, tmp_path / "exams.csv", "--per", "exam", "--out", tmp_path / "out.csv")
    rows, images = (pd.read_csv(tmp_path / name) for name in ("out.csv", "out_images.csv"))
    assert len(rows) == 3 and sorted(images.image) == sorted(exams.image[:9])
    for row in rows.itertuples():
        own = images[images.image == row.deciding_image].iloc[0]
        assert own.exam == row.id and row.deciding_image in [lesion["image"] for lesion in json.loads(row.lesions)]


def test_plain_predict_says_that_images_do_not_add_up_to_a_patient(model, new_rows):
    def warns(table):
        return any("do not add up" in notice for notice in model.predict(table).attrs["notices"])

    assert warns(new_rows[:2].assign(patient="A")) and not warns(new_rows[:2].assign(patient=["A", "B"]))


def test_an_exams_boxes_decide_it_and_its_other_frames_are_ordinary(model, new_rows):
    table = new_rows[:2].assign(patient="A").drop(columns=["id", "lesion"], errors="ignore")
    table.loc[table.index[1], EDGES] = np.nan
    exam, alone = model.predict(table, per="patient"), model.predict(table[:1])
    assert (
        exam.probability[0] == pytest.approx(alone.probability.iloc[0])
        and exam.deciding_image[0] == table.image.iloc[0]
    )
    assert model.predict(table[1:], per="patient").reason[0] == "no_box"


@pytest.fixture
def with_missed_cancers(exams, tmp_path):
    """Twenty more exams, of an empty frame each. Half are labelled as cancers."""
    names = [f"empty-{at}" for at in range(20)]
    images = sorted(map(str, write_empty_frames(tmp_path / "empty", len(names), seed=7).iterdir()))
    more = pd.DataFrame({"image": images, "patient": names, "exam": names, "label": ["benign", "malignant"] * 10})
    return pd.concat([exams, more], ignore_index=True)


def test_an_exam_with_nothing_found_has_no_probability_and_counts_in_the_ranking_alone(
    finder_model, with_missed_cancers, tmp_path
):
    tested = demur.evaluate(finder_model, with_missed_cancers, tmp_path / "test", per="exam")
    table = tested.predictions
    lowest, found = table[table.ranked_lowest == 1], table[table.ranked_lowest == 0]
    assert lowest.label.sum() >= 5 and lowest.id.str.startswith("empty").all() and found.probability.notna().all()
    assert lowest[["probability", "member_1", "entropy"]].isna().all(axis=None) and set(lowest.predicted_class) == {""}
    assert any("no probability" in notice for notice in tested.findings["notices"])
    assessed = demur.assess(tested.out / "predictions.csv", tmp_path / "assess")
    assert assessed.predictions.probability.isna().tolist() == table.probability.isna().tolist()
    auroc = roc_auc_score(table.label, table.probability.fillna(0))
    for own in (tested.findings, assessed.findings):
        assert own["cases"] == len(table) and own["nothing_found"] == len(lowest)
        assert own["metrics"]["auroc"]["value"] == pytest.approx(auroc)
        assert own["metrics"]["brier"]["value"] == pytest.approx(np.mean((found.probability - found.label) ** 2))


def test_assess_reads_a_formatted_mark_of_the_lowest_rank_or_names_its_column(tmp_path):
    rows = [f"{at % 2};0,{at + 10};0,00" for at in range(40)] + ["1;;1,00"] * 5
    (table := tmp_path / "saved.csv").write_text("\n".join(["label;probability;ranked_lowest", *rows]))
    assert demur.assess(table, tmp_path / "out").findings["nothing_found"] == 5
    table.write_text(table.read_text().replace("1,00", "WAHR"))
    with pytest.raises(InputError, match="ranked_lowest is 'WAHR'"):
        demur.assess(table, tmp_path / "again", skip_bad=True)


@pytest.mark.parametrize("strata", [None, Strata(cuts=(0.3, 0.7), chances=(0.3, 0.4, 0.3), pool=(900, 900, 900))])
def test_exams_with_nothing_found_do_not_bend_a_sites_recalibration(strata):
    rng = np.random.default_rng(0)
    score = np.append(np.full(60, 1e-4), rng.uniform(0.02, 0.98, 2000))
    lowest = score == 1e-4
    label = rng.random(len(score)) < np.where(lowest, 0.5, score)

    def slope(**marks):
        return fit_planned(Answers(score, label, ~label, **marks), strata, PolicySettings(), "exact").site_map.slope

    assert slope() < 0.6 and slope(nothing_found=lowest) == pytest.approx(1, abs=0.12)
