"""`demur train`: cross-validate, calibrate, set the policy and freeze a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.cohorts.cells import write_csv
from demur.cohorts.reading import read_cohort
from demur.files import PathLike, content_key
from demur.findings.cases import Finding, Triaged, plain
from demur.findings.folds import both_policies, classification_by_fold
from demur.findings.performance import class_table, headline, performance
from demur.findings.targets import Trial, capacity, closed_tiers, target_table
from demur.findings.triage import frozen_findings, triage_outcomes
from demur.images.slides import is_slide
from demur.inference.explain import explain
from demur.inference.model import RANDOM_WEIGHTS, Predictor
from demur.progress import Notices, say
from demur.report.training import training_report
from demur.schema.recipe import Recipe
from demur.schema.settings import Overrides, load_recipe
from demur.stats.arrays import Floats, one_per_patient
from demur.stats.calibration import positive_share
from demur.training.cache import Cache
from demur.training.crossval import Fitted, fit_partitions, out_of_fold_table
from demur.training.freeze import freeze, network_of
from demur.training.material import Material, gather, set_test_split_aside
from demur.training.members import Trainer, check_resources
from demur.training.partitions import fold_tests, partitions
from demur.training.trunks import store_trunks
from demur.workflows.options import Names, Reading, names, read_options
from demur.workflows.output import Result, document, output_folder

_HIGHEST_MI = 0.05


def _capacity(material: Material, recipe: Recipe, threshold_cases: np.ndarray) -> list[str]:
    """Counted as certification will count: one seeded case per patient, of those that set the thresholds."""
    label = material.label[threshold_cases][one_per_patient(material.group[threshold_cases], recipe.seed)]
    return capacity(int(label.sum()), len(label), recipe.policy)


def _uncalibrated(material: Material, folds: Sequence[Fitted], cases: pd.Index) -> Floats:
    probability = np.empty(len(material))
    for fold in folds:
        probability[fold.part.test] = positive_share(softmax(fold.logits, axis=2), material.positive_kinds).mean(axis=1)
    return np.asarray(probability[cases])


def _policy_findings(
    recipe: Recipe, final: Fitted, folds: Sequence[Fitted], table: pd.DataFrame, cases: Triaged
) -> Finding:
    trials = [
        Trial(fold.basis, cases[table.fold.to_numpy() == number].for_policy()) for number, fold in enumerate(folds, 1)
    ]
    targets = target_table(Trial(final.basis, final.basis), trials, recipe.policy, recipe.seed)
    return {
        "policy": final.decider.policy,
        "targets": targets,
        "closed": closed_tiers(final.decider.policy, recipe.policy, targets),
        "policies": both_policies(trials, recipe.policy, recipe.seed, recipe.members * recipe.passes),
        "folds": classification_by_fold(trials),
    }


def _gradcam_panel(trainer: Trainer, fold: Fitted, table: pd.DataFrame) -> list[tuple[str, Sequence[object]]]:
    """The paper's Figure 5: four seeded picks from the first fold, explained by that fold's members."""
    rows, rng = table.loc[fold.part.test], np.random.default_rng(trainer.recipe.seed)
    label, called = rows.label.to_numpy(dtype=bool), rows.probability.to_numpy() >= 0.5
    kinds = {
        "True negative": ~label & ~called,
        "True positive": label & called,
        "Mistake": label != called,
        "High mutual information": rows.mutual_information
        >= max(rows.mutual_information.quantile(1 - _HIGHEST_MI), 1e-12),
    }
    network, panel = network_of(fold).accelerate(trainer.runtime), []
    for title, chosen in kinds.items():
        case = rng.choice(rows.index[chosen]) if chosen.any() else None
        if case is None or is_slide((view := trainer.material.cohort.views[case][0]).path):
            continue
        row = rows.loc[case]
        if shown := explain(
            network, view, [trainer.material.classes.index(row.predicted_class)], trainer.recipe.explain == "ensemble"
        ):
            caption = (
                f"{title}\n{'positive' if row.label else 'negative'}, p = {row.probability:.2f}, MI = "
                f"{row.mutual_information:.3f}"
            )
            panel.append((caption, [shown.crop, shown.overlay]))
    return list(panel)


def _test(model: Path, test: Material, recipe: Recipe, notices: Notices) -> Finding:
    predictor = Predictor(model, recipe.device, recipe.precision)
    table = predictor.run(test.cohort, test.outcome, notices).table
    write_csv(table, model.parent / "test_predictions.csv")
    return frozen_findings(Triaged.of(table, test.group), predictor.card.policy, recipe.seed)


def train(
    cohort: PathLike,
    out: PathLike,
    *,
    recipe: PathLike = "fast",
    overrides: Overrides = None,
    positive: Names = None,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    cluster: str | None = None,
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Write `out/model`, the out-of-fold predictions and a report. Run it again to resume after a break."""
    plan, notices = load_recipe(recipe, overrides), Notices()
    check_resources(plan, cluster)
    with output_folder(
        out, [cohort, recipe, *filter(None, [plan.weights])], force, ("model", "test_predictions.csv")
    ) as output:
        read = read_cohort([Path(cohort)], read_options(reading), notices, plan.mask_cases == "components")
        output.spare(read.files)
        store = Cache(cache)
        material = gather(read, plan, names(positive), store, skip_bad, notices)
        material, test = set_test_split_aside(material, plan.test_split, notices)
        parts = partitions(material, plan, fold_tests(material, plan))
        could = _capacity(material, plan, parts[-1].stop if plan.protocol == "holdout" else np.arange(len(material)))
        say(
            f"Positive class: {', '.join(material.positive)}. Thresholds will rest on "
            + "\n".join(could if plan.policy.kind == "certified" else could[:1])
        )
        run_key = content_key(
            material.prepared.crops.path.parent.name, material.cohort.cases.to_json(), plan.model_dump_json()
        )
        if output.differs_from_unfinished_run(run_key):
            notices.add(
                "The cohort or the recipe has changed since the unfinished run here. Only work that the change can't "
                "affect is reused."
            )
        if plan.weights == "random":
            notices.add(RANDOM_WEIGHTS)
        trainer = Trainer(material, plan, store_trunks(plan, store), store)
        *folds, final = fit_partitions(trainer, parts, cluster)

        say("Calibrated. Writing the model and the report.")
        table = out_of_fold_table(trainer, folds)
        cases, before = (Triaged.of(table, material.group[table.index]), _uncalibrated(material, folds, table.index))
        own = performance(cases, plan.seed) | {"triage": triage_outcomes(cases, plan.seed)}
        card = freeze(trainer, final, folds, plain(own), output.staging / "model")
        findings = own | _policy_findings(plan, final, folds, table, cases)
        findings |= {
            "cohort": read.name,
            "positive": material.positive,
            "classes": class_table(material.cohort.cases.label[table.index].tolist(), cases.patient),
            "uncalibrated": headline(Triaged.of(table.assign(probability=before), cases.patient)),
            "test": test and _test(output.staging / "model", test, plan, notices),
            "histories": [job.history for fitted in (*folds, final) for job in fitted.jobs],
            "capacity": could,
            "left_out": material.left_out,
        }
        found = document("train", findings, notices)
        panel = _gradcam_panel(trainer, folds[0], table) if images else []
        return output.publish(found, training_report(found, cases, before, card, panel), table, images)
