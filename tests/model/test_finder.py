"""Finding lesions: their own certificate, frames with none or several, and every command on frames with no box."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import TINY, TINY_FINDER, empty_phantom, save_dicom
from PIL import Image
from scipy.ndimage import binary_opening
from scipy.special import expit, logit

import demur
from demur.data.boxes import Box
from demur.data.case import CaseCheck, ViewCheck
from demur.data.crop import Crop, LooseCrop, VariedFrame, whole_frame
from demur.errors import InputError
from demur.io.images.crops import cut
from demur.model.finder import Proposal, lesions_from
from demur.model.scoring import Instance, ScoredCase
from demur.training.crossval import fit_fallback
from demur.training.finder import _in_each_look

EDGES = list(Box._fields)


@pytest.fixture
def new(like_phantoms):
    table = pd.read_csv(like_phantoms)
    return table.assign(image=[str(like_phantoms.parent / image) for image in table.image])


def iou(one, other):
    return np.array([Box(*a).overlap(Box(*b)) for a, b in zip(one[EDGES].values, other[EDGES].values, strict=True)])


def test_the_report_counts_what_the_out_of_fold_table_shows(finding, phantoms):
    table, found = pd.read_csv(finding.out / "found_predictions.csv"), finding.findings["found_boxes"]
    boxed = (table.box_source == "found").to_numpy()
    overlap = iou(table[boxed], pd.read_csv(phantoms)[boxed])
    assert table.iou[boxed].to_numpy() == pytest.approx(overlap) and np.mean(overlap >= 0.5) > 0.7
    assert found["localisation"]["overlapping"]["count"] == np.sum(overlap >= 0.5)
    assert found["triage"]["by_case"]["decided"]["count"] == np.sum(table.tier != "review") > 0
    assert set(table.tier[~boxed]) <= {"review"} and set(finding.predictions.box_source) == {"given"}
    assert found["policy"] != finding.findings["policy"] and found["empty_frames"]["ruled_in"]["value"] < 0.1


def test_each_case_gets_the_thresholds_for_its_kind_of_box(finder_model, new):
    mixed = new.astype(dict.fromkeys(EDGES, float))
    mixed.loc[::2, EDGES] = np.nan
    table, card = finder_model.predict(mixed), finder_model.card
    assert set(table.box_source[1::2]) == {"given"} and (table[EDGES][1::2] == new[EDGES][1::2]).all(axis=None)
    assert table.probability[1::2].tolist() == finder_model.predict(new).probability[1::2].tolist()
    assert table.probability[::2].tolist() == finder_model.predict(new.drop(columns=EDGES)).probability[::2].tolist()
    for source in ("given", "found"):
        policy = card.certificate_for("image", source, "fp32").policy
        own = table[(table.box_source == source) & (table.reason != "unfamiliar")]
        assert len(own) > 30
        assert ((own.tier == "rule_in") == (own.probability >= policy.rule_in.threshold)).all()


def test_not_finding_is_never_ruling_out(finder_model):
    rng = np.random.default_rng(9)
    table = finder_model.predict([empty_phantom(rng) for _ in range(30)])
    missed = table[table.box_source == "none"]
    assert len(missed) >= 24 and set(missed.tier) == {"review"} and missed[EDGES].isna().all(axis=None)
    assert set(missed.reason) <= {"no_lesion_found", "unfamiliar"}


def test_proposals_become_one_lesion_for_each_cluster():
    boxes = np.array([[0.1, 0.1, 0.3, 0.3], [0.12, 0.1, 0.32, 0.3], [0.6, 0.6, 0.9, 0.9], [0.15, 0.15, 0.2, 0.2]])
    first, second = lesions_from(np.array([0.3, 0.3, 0.35, 0.05]), boxes, (100, 200))
    assert first == (Box(11, 20, 31, 60), pytest.approx(0.6)) and second == (Box(60, 120, 90, 180), pytest.approx(0.35))


def test_a_frame_takes_the_answer_of_its_riskiest_lesion(finder_model, new, monkeypatch):
    table = finder_model.predict(new)
    low, high = (new.loc[row] for row in (table.probability.idxmin(), table.probability.idxmax()))
    both = Image.fromarray(np.hstack([np.asarray(Image.open(own.image)) for own in (low, high)]))
    boxes = [Box(*low[EDGES]), Box(*(high[EDGES] + [224, 0, 224, 0]))]
    lesions = lesions_from(np.array([0.6, 0.4]), np.array(boxes) / (both.size * 2), both.size)
    monkeypatch.setattr("demur.model.finder.lesions_from", lambda *_: lesions)
    found = finder_model.predict(both).iloc[0]
    each = json.loads(found.lesions)
    assert [own["box"] for own in each] == [list(box) for box in boxes] and Box(*found[EDGES]) == boxes[1]
    assert found.probability == each[1]["probability"] > each[0]["probability"] and found.tier != "rule_out"


def test_the_fallback_agrees_with_statsmodels_and_is_the_prevalence_where_no_box_is_in_doubt():
    rng = np.random.default_rng(0)
    score, confidence = rng.normal(0, 2, 20_000), rng.uniform(0.3, 1, 20_000)
    ill = (rng.random(20_000) < expit(confidence * score - 2 * (1 - confidence))).astype(int)
    logits = np.stack([-score / 2, score / 2], axis=1)[:, None]
    expected = sm.GLM(ill, 1 - confidence, sm.families.Binomial(), offset=confidence * score).fit().params[0]

    def fallback(confidences):
        cases = zip(logits, confidences, strict=True)
        return fit_fallback([ScoredCase(CaseCheck(()), [Instance(None, own, 0, c)], own) for own, c in cases], ill)

    assert np.diff(fallback(confidence))[0] == pytest.approx(expected, abs=0.01)
    assert expit(np.diff(fallback(np.ones(20_000)))[0]) == pytest.approx(ill.mean(), abs=0.001)


def test_a_doubtful_box_gives_a_less_extreme_answer(finder_model, new, monkeypatch):
    given = finder_model.predict(new).probability
    found = []
    for confidence in (1, 0.5):
        for row in (given.idxmin(), given.idxmax()):
            lesions = [Proposal(Box(*new.loc[row, EDGES]), confidence)]
            monkeypatch.setattr("demur.model.finder.lesions_from", lambda *_, own=lesions: own)
            found.append(finder_model.predict(new.image[row]).probability[0])
    sure_low, sure_high, unsure_low, unsure_high = logit(found)
    assert unsure_high - unsure_low == pytest.approx((sure_high - sure_low) / 2, rel=0.1) and sure_high > sure_low + 2


def test_a_cine_is_searched_past_its_middle_frame(finder_model, new, tmp_path):
    stills = finder_model.predict(new.drop(columns=EDGES))
    row, rng = stills.box_confidence.idxmax(), np.random.default_rng(1)
    frames = [np.asarray(empty_phantom(rng)) for _ in range(10)]
    frames[7] = np.asarray(Image.open(new.image[row]))
    table = finder_model.predict(save_dicom(tmp_path / "cine.dcm", np.stack(frames)))
    assert table.box_frame[0] == 7 and table.probability[0] == pytest.approx(stills.probability[row])
    assert (table.tier[0], table.reason[0]) == ("review", "no_certificate")
    frames[5] = np.zeros_like(frames[5])
    dark = finder_model.predict(save_dicom(tmp_path / "dark.dcm", np.stack(frames)))
    assert (dark.box_frame[0], dark.probability[0]) == (7, table.probability[0])
    assert finder_model.predict(save_dicom(tmp_path / "black.dcm", np.stack([frames[5]] * 6))).reason[0] == "blank"


def test_whole_frames_do_not_count_as_caught_by_the_certificate_for_given_boxes(finder_model, new, tmp_path):
    mixed = new.astype(dict.fromkeys(EDGES, float))
    mixed.loc[:9, EDGES] = np.nan
    found, boxed = (demur.evaluate(finder_model, own, tmp_path / str(len(own))).findings for own in (mixed, mixed[10:]))
    assert found["triage"] == boxed["triage"] and [own["problem"] for own in found["left_out"]] == ["no_box"] * 10


def test_found_boxes_that_are_read_back_keep_their_own_thresholds(finder_model, new, tmp_path):
    first = finder_model.predict(new[:8].drop(columns=EDGES))
    again = finder_model.predict(first[[*EDGES, "box_source"]].assign(image=new.image[:8]))
    assert "found" in set(again.box_source) and again.probability.tolist() == first.probability.tolist()


def test_each_command_names_its_certificate_and_adapt_closes_what_its_cases_do_not_cover(finder_model, new, tmp_path):
    frames, card = new.drop(columns=EDGES), finder_model.card
    tested = demur.evaluate(finder_model, frames, tmp_path / "found")
    assert (
        tested.findings["boxes"] == "found"
        and tested.findings["policy"] == card.certificate_for("image", "found", "fp32").policy.model_dump()
    )
    answer = ["probability", "tier", "reason", "box_source"]
    pd.testing.assert_frame_equal(tested.predictions[answer], finder_model.predict(frames)[answer])
    assert demur.evaluate(finder_model, new, tmp_path / "given").findings["boxes"] == "given"
    assert not demur.monitor(finder_model, frames, tmp_path / "drift").alarm
    site = demur.load(demur.adapt(finder_model, frames, tmp_path / "site").out / "model")
    assert site.card.certificate.scope.boxes == "found" and site.card.certificate.policy.evidence == "exact"
    assert set(site.predict(new).reason) == {"no_certificate"} and "rule_in" in set(site.predict(frames).tier)
    planned = demur.plan(finder_model, frames.drop(columns="label"), tmp_path / "plan", labels=60)
    listed = pd.read_csv(planned.out / "to-label.csv")
    listed.assign(label=listed.patient.map(new.set_index("patient").label)).to_csv(
        planned.out / "to-label.csv", index=False
    )
    adapted = demur.adapt(finder_model, planned.out / "to-label.csv", tmp_path / "by-plan", plan=planned.out)
    assert planned.findings["boxes"] == adapted.findings["boxes"] == "found" and "xmin" not in listed


def test_the_robustness_table_counts_the_tiers_that_wider_boxes_change(model, new, tmp_path):
    rows = demur.evaluate(model, new[:60], tmp_path, robustness=True).findings["robustness"]
    across, down = 0.15 * (new.xmax - new.xmin), 0.15 * (new.ymax - new.ymin)
    wider = new.assign(xmin=new.xmin - across, xmax=new.xmax + across, ymin=new.ymin - down, ymax=new.ymax + down)
    changed = np.mean(model.predict(wider[:60]).tier != model.predict(new[:60]).tier)
    assert (rows[0]["tiers_changed"], rows[1]["tiers_changed"]) == (0, pytest.approx(changed)) and changed > 0
    assert len(rows) == 8 and all(row["probability_shift"] != 0 for row in rows[1:])


def test_a_loose_crop_depends_only_on_the_box_and_the_draw(new):
    image, box, crop = Image.open(new.image[0]), Box(*new.loc[0, EDGES]), Crop(size=32, grayscale=True)
    one, other = (cut(image, box, own) for own in LooseCrop.of(crop, 2))
    assert np.array_equal(one, cut(image, Box(*map(float, box)), LooseCrop.of(crop, 1)[0]))
    assert not np.array_equal(one, other) and not np.array_equal(one, cut(image, box, crop))


def test_explanations_show_the_found_box(finder_model, new, tmp_path):
    best = new.image[finder_model.predict(new.drop(columns=EDGES)).box_confidence.idxmax()]
    demur.predict(finder_model, best, out=tmp_path / "one.csv", explain=tmp_path / "maps")
    frame = np.asarray(Image.open(next((tmp_path / "maps").iterdir())).convert("RGB"))[:, :480].astype(int)
    assert np.sum(frame[..., 0] - frame[..., 2] > 100) > 100


def test_what_a_finder_cannot_learn_from_is_refused(model, rows, empty_frames, tmp_path):
    attempts = {
        "needs overrides=.*find_lesions": {"cohort": rows, "overrides": TINY, "no_lesion": empty_frames},
        "at least 20 cases with a box": {"cohort": rows.drop(columns=EDGES), "overrides": TINY_FINDER},
        "have a box or a mask": {"cohort": rows, "overrides": TINY_FINDER, "no_lesion": rows[:3]},
        "also a case of the cohort": {"cohort": rows, "overrides": TINY_FINDER, "no_lesion": rows[["image"]][:3]},
    }
    for message, options in attempts.items():
        with pytest.raises(InputError, match=message):
            demur.train(out=tmp_path, **options)
    with pytest.raises(InputError, match="find=True needs"):
        demur.predict(model, rows[:2], out=tmp_path / "out.csv", find=True)


def test_adapting_on_boxed_cases_renews_the_thresholds_for_whole_frames_too(finder_model, new, tmp_path):
    result = demur.adapt(finder_model, new[:20], tmp_path, overrides={"policy.rule_in.target": 0.99})
    assert "decides nothing" in result.summary[0]
    frames, site = new[20:].drop(columns=EDGES), demur.load(tmp_path / "model")
    assert set(finder_model.predict(frames).tier) > {"review"} and set(site.predict(frames).tier) == {"review"}
    assert [(own.scope.boxes, own.adaptation.patients) for own in site.card.certificates] == [
        ("given", 20),
        ("found", 20),
    ]


def test_a_varied_frames_box_is_where_its_lesion_went():
    box, pixels = Box(150, 60, 210, 100), np.zeros((200, 300), np.uint8)
    pixels[60:100, 150:210] = 100
    check, shares = ViewCheck(size=(300, 200), box=box), np.divide([box], (300, 200, 300, 200))
    moved = _in_each_look(shares, check, 12)[1:, 0]
    for crop, expected in zip(VariedFrame.of(whole_frame(140), 12), moved, strict=True):
        shown = cut(Image.fromarray(pixels), box, crop)[..., 0]
        rows, columns = np.nonzero(binary_opening(shown > 20, np.ones((7, 7))))  # Calipers are thinner.
        seen = Box(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert seen.overlap(Box(*expected * 140)) > 0.75
    assert np.ptp(moved, axis=0).min() > 0.1


def test_a_finder_that_saw_no_normal_frame_rules_in_only_on_the_users_word(finding, new, tmp_path):
    folder, frames = shutil.copytree(finding.out / "model", tmp_path / "model"), new.drop(columns=EDGES)
    card = json.loads((folder / "model.json").read_text())
    card["finder"]["empty_frames"] = 0
    (folder / "model.json").write_text(json.dumps(card))
    model = demur.load(folder)
    unsure, stated = model.predict(frames), model.predict(frames, each_has_lesion=True)
    assert "rule_in" in set(stated.tier) & set(model.predict(new).tier)
    assert unsure.tier.tolist() == stated.tier.replace("rule_in", "review").tolist()
