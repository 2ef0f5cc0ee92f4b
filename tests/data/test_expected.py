import json

import pytest
from helpers import ROOT

from demur.data.case import ViewCheck
from demur.data.expected import ExpectedExam
from demur.data.settings import built_in_recipes, load_recipe
from demur.model.migrations import from_format_1_or_2


@pytest.mark.parametrize(
    ("recipe", "modality", "body_part", "doppler", "objection"),
    [
        ("thyroid", "US", "THYROID", False, ""),
        ("thyroid", "US", "Head and neck", False, ""),
        ("thyroid", "OT", "SMALL PARTS", False, ""),
        ("thyroid", "", "", False, ""),
        ("thyroid", "US", "LEFT KIDNEY", True, "wrong_exam"),
        ("thyroid", "US", "BREAST", False, "wrong_exam"),
        ("thyroid", "CT", "NECK", False, "wrong_exam"),
        ("thyroid", "", "", True, "doppler"),
        ("breast", "US", "AXILLA", False, ""),
        ("breast", "MG", "BREAST", False, "wrong_exam"),
        ("fast", "CT", "KIDNEY", False, ""),
        ("fast", "US", "", True, "doppler"),
        ("histology", "", "", True, ""),
    ],
)
def test_objection(recipe, modality, body_part, doppler, objection):
    check = ViewCheck(modality=modality, body_part=body_part, doppler=doppler)
    assert load_recipe(recipe).expects.objection(check) == objection


def test_it_can_be_set_as_plain_text():
    recipe = load_recipe("thyroid", ["expects.modality=us", "expects.body_parts=liver,abdomen"])
    assert recipe.expects == ExpectedExam(modality="US", body_parts=["liver", "abdomen"])
    assert recipe.expects.objection(ViewCheck(modality="US", body_part="LIVER")) == ""


@pytest.mark.parametrize("name", built_in_recipes())
def test_an_earlier_model_expects_what_its_recipe_does(name):
    card = json.loads((ROOT / "tests" / "formats" / "2" / "model" / "model.json").read_text("utf-8"))
    card["provenance"]["recipe"]["name"] = name
    assert from_format_1_or_2(card).inputs.expects == load_recipe(name).expects
