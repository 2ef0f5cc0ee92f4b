"""`predict` and the model folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, contents, run, save
from PIL import Image

import demur
from demur.data.case import View
from demur.errors import InputError, ModelError
from demur.io.images.crops import cut, log_aspect
from demur.io.phantoms import write_phantoms
from demur.model.card import FORMAT
from demur.model.folder import probe_logits, probe_picture, read_card, read_weights
from demur.model.loaded import predictor_of
from demur.model.networks import EngineTrunk
from demur.model.runtime import PLAIN
from demur.training.nets.network import Network, TorchTrunk

EDGES = ["xmin", "ymin", "xmax", "ymax"]


def test_the_command_the_api_and_a_single_image_agree(model, like_phantoms, tmp_path):
    table = model.predict(like_phantoms)
    written = demur.predict(model.path, like_phantoms, out=tmp_path / "all.csv").predictions
    pd.testing.assert_frame_equal(written, table, check_dtype=False)
    row = pd.read_csv(like_phantoms).iloc[77]
    assert (
        run(
            "predict",
            model.path,
            like_phantoms.parent / row.image,
            "--box",
            ",".join(map(str, row[EDGES])),
            "--out",
            tmp_path / "one.csv",
        )
        == 0
    )
    assert pd.read_csv(tmp_path / "one.csv", converters={"probability": float}).probability[0] == table.probability[77]
    assert np.mean((table.probability >= 0.5) == table.label) > 0.8


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_either_precision_gives_the_plain_networks_logits_on_any_cpu(model, precision, tolerance):
    plain = Network(read_weights(model.path, model.card)[0], PLAIN)
    image, box = probe_picture()
    crop = torch.tensor(cut(image, box, plain.trunks[0].spec.crop))[None]
    with torch.inference_mode():
        views = torch.cat([crop, crop.flip(2)])[: len(plain.members[0].views)]
        features, aspect = plain.trunks[0](views), torch.tensor([log_aspect(box)])
        expected = torch.cat([head(features, aspect).mean(dim=0) for head in plain.heads]).numpy()
    assert probe_logits(predictor_of(model.path, precision=precision).scorer) == pytest.approx(expected, abs=tolerance)


def test_no_case_is_dropped_and_odd_ones_go_to_review(model, tmp_path, capsys):
    save(tmp_path / "in/blank.png", np.full((64, 64), 240, np.uint8))
    save(tmp_path / "in/other/stripes.png", np.tile(np.uint8([0, 0, 0, 255, 255, 255]), (96, 16)))
    (tmp_path / "in/broken.png").write_text("not a picture")
    table = model.predict(tmp_path / "in")
    assert dict(zip(table.id, table.reason, strict=True)) == {
        "blank": "blank",
        "broken": "unreadable",
        "stripes": "unfamiliar",
    }
    assert set(table.tier) == {"review"} and table.probability.isna().tolist() == [True, True, False]
    assert "say nothing of whole frames" in capsys.readouterr().err
    with pytest.raises(InputError, match="No case could be read"):
        model.predict(tmp_path / "in/broken.png")


def test_a_model_of_lesions_gives_a_whole_frame_no_tier(model, lesion_crop, new_rows, tmp_path, capsys):
    frame, crop = model.predict(lesion_crop).iloc[0], model.predict(lesion_crop, cropped=True).iloc[0]
    assert (frame.tier, frame.reason, crop.tier) == ("review", "no_box", "rule_in")
    assert frame.probability == crop.probability and "with 30% of its width" in capsys.readouterr().err
    frames = new_rows[:40].drop(columns=EDGES)
    tested = demur.evaluate(model, frames, tmp_path / "test").findings
    assert (
        set(tested["triage"]["reasons"]) <= {"no_box", "unfamiliar"}
        and not tested["triage"]["by_case"]["decided"]["count"]
    )
    with pytest.raises(InputError, match="No case has a box"):
        demur.adapt(model, frames, tmp_path / "site")


def test_whole_frames_among_boxed_lesions_set_no_threshold(rows, tmp_path):
    rows = rows[:150].astype(dict.fromkeys(EDGES, float))
    rows.loc[:29, EDGES] = np.nan
    result = demur.train(rows, tmp_path, overrides=TINY | {"policy.familiarity_gate": False})
    assert set(result.predictions.reason[:30]) == {"no_box"} and result.findings["policy"]["units"] == 120


def test_a_loaded_model_honours_another_precision_and_device(model, rows, tmp_path):
    loaded = demur.load(model.path, precision="bf16")
    found = {
        precision: demur.predict(loaded, rows[:5], out=tmp_path / f"{precision}.csv", precision=precision).predictions
        for precision in ("auto", "fp32")
    }
    assert found["auto"].probability.tolist() == loaded.predict(rows[:5]).probability.tolist()
    assert (
        found["fp32"].probability.tolist()
        == demur.load(model.path, precision="fp32").predict(rows[:5]).probability.tolist()
    )
    assert found["fp32"].probability.tolist() != found["auto"].probability.tolist()
    with pytest.raises(InputError, match="no device 'cuda:7'"):
        demur.evaluate(loaded, rows, tmp_path / "out", device="cuda:7")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_probe_checks_the_network_that_serves(model, monkeypatch, precision):
    kind = TorchTrunk if precision == "bf16" else EngineTrunk
    extract = kind.extract
    monkeypatch.setattr(kind, "extract", lambda trunk, crops, views: -extract(trunk, crops, views))
    with pytest.raises(ModelError, match="probe image"):
        demur.load(model.path, precision=precision)


def test_a_new_model_has_the_keys_of_its_format_and_only_more_that_have_defaults(finder_model):
    def keys(value, path=""):
        if isinstance(value, list):
            return {path}.union(*(keys(item, path) for item in value))
        if not isinstance(value, dict) or path.endswith((".recipe", ".performance", ".site_map", ".adaptation")):
            return {path}
        return set().union(*(keys(item, f"{path}.{name}") for name, item in value.items()))

    stored = ROOT / "tests" / "formats" / str(FORMAT) / "model"
    written, read = json.loads((stored / "model.json").read_text()), read_card(stored).model_dump()
    assert keys(written) <= keys(read) == keys(finder_model.card.model_dump())


def test_a_lesions_logits_are_pooled_before_calibration(model, like_phantoms):
    predictor = predictor_of(model)
    one, other = (View(path) for path in sorted((like_phantoms.parent / "images").iterdir())[:2])
    scored = list(predictor.score([[one], [other], [one, other]]))
    first, second, both = predictor.measure(scored, model.card.certificate).logits
    assert both == pytest.approx((first + second) / 2)


def test_an_output_never_lands_on_an_input(model, like_phantoms):
    before = contents(like_phantoms.parent), contents(model.path)
    for out in (
        like_phantoms,
        next((like_phantoms.parent / "images").iterdir()),
        model.path / "model.json",
        model.path / "new.csv",
    ):
        with pytest.raises(InputError, match="which is an input"):
            demur.predict(model, like_phantoms, out=out, force=True)
    assert before == (contents(like_phantoms.parent), contents(model.path))


def test_the_model_folder_holds_no_patient_id_path_or_pickle(model, phantoms):
    text = (model.path / "model.json").read_text()
    assert "synthetic-first" not in text and str(phantoms.parent.parent) not in text
    assert {path.suffix for path in model.path.iterdir()} == {".json", ".safetensors", ".onnx"}
    assert not any(b"site-packages" in graph.read_bytes() for graph in model.path.glob("*.onnx"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda card: card.update(format=FORMAT + 1), "Upgrade"),
        (lambda card: card["certificates"][0].pop("policy"), "damaged: certificates.0.policy"),
        (lambda card: card["certificates"][0]["performance"].pop("metrics"), "damaged: certificates.0.performance"),
        (lambda card: card["checksums"].update({"head-1.safetensors": "0"}), "fails its checksum"),
        (lambda card: card["checksums"].update({"trunk-1.onnx": "0"}), "fails its checksum"),
        (lambda card: card["trunks"][0]["crop"].update(margin=0.0), "probe image"),
    ],
)
def test_a_damaged_model_is_refused(model, tmp_path, change, message):
    card = json.loads((shutil.copytree(model.path, tmp_path / "model") / "model.json").read_text())
    change(card)
    (tmp_path / "model/model.json").write_text(json.dumps(card))
    with pytest.raises(ModelError, match=message):
        demur.load(tmp_path / "model")


def test_an_edited_mean_moves_no_answer_and_stops_the_heat_maps(model, rows, tmp_path):
    """The graph has its own copy of the mean, under a checksum. Only torch reads the one in `model.json`."""
    card = json.loads((shutil.copytree(model.path, tmp_path / "model") / "model.json").read_text())
    card["trunks"][0].update(mean=[0.1] * 3)
    (tmp_path / "model/model.json").write_text(json.dumps(card))
    edited, view = demur.load(tmp_path / "model"), View(Path(rows.image[0]))
    assert edited.predict(rows[:5]).probability.tolist() == model.predict(rows[:5]).probability.tolist()
    assert predictor_of(model).explainer(view, [1], True) is not None
    with pytest.raises(ModelError, match="probe image"):
        predictor_of(edited).explainer(view, [1], True)


def test_the_probe_notices_a_change_in_resizing(model, monkeypatch):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, *_: resize(image, size, Image.Resampling.NEAREST))
    with pytest.raises(ModelError, match="probe image"):
        demur.load(model.path)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_model_of_each_format_gives_its_stored_answers_with_no_network(version, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("loading a model used the network"))
    folder = ROOT / "tests" / "formats" / str(version)
    stored, expected = demur.load(folder / "model", precision="fp32"), pd.read_csv(folder / "expected.csv")
    table = stored.predict(folder / "cohort.csv")
    if version == 2:  # Adapted on boxed cases alone, which left the first site's thresholds for found boxes.
        expected.loc[4:, "tier"] = "review"
        assert table.reason[4:].tolist() == ["no_certificate"] * 2
    assert table.tier.tolist() == expected.tier.tolist()
    for name in ("probability", "unfamiliarity", "member_2"):
        assert table[name].to_numpy() == pytest.approx(expected[name], abs=1e-3)
    assert demur.evaluate(stored, write_phantoms(tmp_path, 12, seed=9), tmp_path / "out").findings["cases"] == 12
