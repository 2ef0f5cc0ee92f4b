"""Recipes and suites, and the papers' settings value by value."""

import pytest
from helpers import ROOT

from demur.data.settings import built_in_recipes, load_recipe
from demur.errors import InputError
from demur.studies.benchmark.suite import load_suite


def assert_values(recipe, expected):
    for key, value in expected.items():
        found = recipe
        for part in key.split("."):
            found = getattr(found, part)
        assert found == value, key


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_load(name):
    assert load_recipe(name).name == name


@pytest.mark.parametrize("name", built_in_recipes())
def test_only_the_thyroid_recipes_rule_in_by_ppv(name):
    goal = load_recipe(name).policy.rule_in
    assert goal.metric == ("ppv" if name.startswith(("thyroid", "demo")) else "specificity")
    assert goal.target == (0.9 if name == "breast" else 0.95)


def test_a_file_extends_a_recipe_and_set_wins(tmp_path):
    (tmp_path / "mine.toml").write_text(
        '\ufeffextends = "thyroid"\r\nfolds = 3\r\nweights = "w.safetensors"\r\n[crop]\r\nsize = 98\r\n'
    )
    recipe = load_recipe(tmp_path / "mine.toml", ["folds=4", "backbone=resnet18", "test_split=2024"])
    expected = {"folds": 4, "crop.size": 98, "crop.grayscale": True, "backbone": ["resnet18"], "test_split": "2024"}
    assert_values(recipe, expected | {"weights": str(tmp_path / "w.safetensors")})


def test_more_crops_inherit_from_the_first():
    assert [(crop.size, crop.grayscale) for crop in load_recipe("thyroid", {"more_crops": [{"size": 98}]}).crops] == [
        (112, True),
        (98, True),
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("polcy.rule_out.target=0.9", "Did you mean policy.rule_out.target"),
        ("crop.sise=3", "Did you mean crop.size"),
        ("policy.rule_out.target=99", "target is 99.*less than 1"),
        ("policy.rule_in.target=0,9", "valid number"),
        ("run_folds=1", "protocol=holdout"),
        ("folds", "key=value"),
        ("mean=[0.5]", "mean.*three numbers"),
        ("mean=[123.7, 116.3, 103.5]", "divide.*by 255"),
        ("std=[0.2, 0, 0.2]", "std.*greater than 0"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(InputError, match=message):
        load_recipe("fast", [setting])


def test_mean_and_std_are_the_backbones_own_unless_set():
    assert_values(load_recipe(), {"mean": [], "std": []})
    recipe = load_recipe("fast", ["mean=[0.7, 0.6, 0]", "std=0.2,0.3,1"])
    assert_values(recipe, {"mean": [0.7, 0.6, 0], "std": [0.2, 0.3, 1]})


@pytest.mark.parametrize(
    ("method", "key", "none", "some"),
    [("heads", "heads.dropout", 0, 0.1), ("finetune", "finetune.dropout", [0, 0], [0.1, 0])],
)
def test_dropout_passes_need_dropout_in_the_head_that_is_used(method, key, none, some):
    settings = {"method": method, "dropout_passes": 8}
    assert load_recipe("fast", settings | {key: some}).passes == 8
    with pytest.raises(InputError, match=f"Raise {key}"):
        load_recipe("fast", settings | {key: none})


def test_bad_recipe_files(tmp_path):
    for text, message in (
        ('extends = "a.toml"', "extends itself"),
        ("folds = 3,5", "not valid TOML"),
        ('extends = "thyriod"', "Did you mean thyroid"),
    ):
        (tmp_path / "a.toml").write_text(text)
        with pytest.raises(InputError, match=message):
            load_recipe(tmp_path / "a.toml")


def test_thyroid_paper_has_every_value_that_the_paper_states():
    recipe = load_recipe("thyroid-paper")
    assert [recipe.seed_of(member) for member in range(recipe.members)] == [42, 123, 7, 2024, 999]
    assert recipe.backbone[0].startswith("convnext_tiny") and recipe.finetune.se_reduction and recipe.finetune.clip
    assert_values(
        recipe,
        {
            "method": "finetune",
            "folds": 5,
            "run_folds": 0,
            "protocol": "holdout",
            "calibration": "vector",
            "dropout_passes": 0,
            "explain": "member",
        },
    )
    assert_values(recipe.holdout, {"stop": 0.10, "calibrate": 0.05})
    assert_values(
        recipe.crop,
        {"size": 224, "margin": 0.1, "square": False, "resize": "stretch", "grayscale": True, "autocontrast": True},
    )
    assert_values(recipe.augment, {"mirror": True, "upside_down": False, "rotation": 20})
    assert_values(
        recipe.finetune,
        {
            "dropout": (0.35, 0.5),
            "optimizer": "adamw",
            "learning_rate": 5e-4,
            "backbone_learning_rate": 1e-5,
            "frozen_epochs": 15,
            "epochs": 50,
        },
    )
    assert_values(
        recipe.finetune,
        {
            "batch": 32,
            "accumulate": 2,
            "balanced_sampler": True,
            "label_smoothing": 0.05,
            "monitor": "average_precision",
        },
    )
    assert_values(recipe.policy, {"kind": "paper", "familiarity_gate": False})
    assert_values(
        recipe.policy.paper,
        {"retention": 0.5, "grid": [0.5, 0.7, 0.8, 0.9, 0.95], "npv": 0.98, "ppv": 0.95, "capture": 0.95},
    )


def test_lung_paper_has_every_value_that_the_paper_states():
    suite, recipes = load_suite(ROOT / "examples/lung-paper.toml", None)
    assert (round(3005 * suite.validation), round(3005 * suite.test), len(suite.shifts)) == (524, 159, 5)
    networks = [name.partition(".")[0] for name in recipes["ensemble"].backbone]
    assert networks == ["vgg19", "resnet50", "densenet121", "legacy_xception", "efficientnet_b0"]
    assert_values(
        recipes["ensemble"].finetune,
        {
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "epochs": 300,
            "batch": 32,
            "schedule": "plateau",
            "plateau_epochs": 5,
            "plateau_factor": 0.1,
            "monitor": "accuracy",
        },
    )
    assert_values(
        recipes["mc_dropout"], {"backbone": ["resnet50.a1_in1k"], "dropout_passes": 50, "finetune.dropout": (0.25, 0.5)}
    )
    assert_values(recipes["baseline"], {"dropout_passes": 0, "finetune.dropout": (0, 0)})
    assert recipes["few_shot"].backbone[0].startswith("resnet10t")
    assert_values(
        recipes["few_shot"].few_shot,
        {
            "ways": 2,
            "shots": 5,
            "episodes": 1000,
            "validate_every": 200,
            "validation_episodes": 100,
            "learning_rate": 1e-4,
            "weight_decay": 5e-5,
            "test_tasks": 20,
        },
    )


def test_thyroid_trains_on_loose_boxes_only_beside_a_finder():
    changes = {}, {"find_lesions": True}, {"find_lesions": True, "heads.loose_boxes": 0}
    assert [load_recipe("thyroid", own).heads.loose_boxes for own in changes] == [0, 2, 0]
