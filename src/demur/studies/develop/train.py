"""`demur train`: cross-validate, calibrate, set the policy and freeze a model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.arguments import command, names
from demur.data.checked import CheckedCohort, check_classes_early, set_test_split_aside, training_cases
from demur.data.problems import refuse_chosen
from demur.data.settings import load_recipe
from demur.errors import option
from demur.files import content_key
from demur.io.reading import Purpose, paths_among, read_cohort
from demur.io.rows import ReadOptions
from demur.io.slides import is_slide
from demur.io.tables.cells import write_csv
from demur.model.cache import Cache
from demur.model.card import Named
from demur.model.explain import Explainer
from demur.model.predictor import RANDOM_WEIGHTS, Predictor
from demur.model.table import table_in_input_order
from demur.options import TrainOptions
from demur.progress import Notices, say
from demur.report.findings.breakdown import Questions
from demur.report.findings.performance import FrozenTest, Triaged, frozen_test, headline
from demur.report.findings.study import sources_of
from demur.report.findings.targets import capacity
from demur.stats.arrays import Floats
from demur.stats.calibration import positive_share
from demur.studies.develop.finder import (
    FOUND_PREDICTIONS,
    FOUND_SITE_PREDICTIONS,
    check_can_find,
    finder_trainer,
    found_results,
    read_empty_frames,
    with_found_cases,
)
from demur.studies.develop.folds import both_policies, classification_by_fold
from demur.studies.develop.report import Development, Panel, training_report
from demur.studies.develop.scopes import Validated, left_out_sites
from demur.studies.folders import Output, output_folder
from demur.studies.output import Result, kept_columns, publish, with_cohort_columns
from demur.studies.scored import ScoredCohort, score_cases
from demur.studies.study import model_name, named_inputs, other_columns, questions, recipe_files, study_of
from demur.training.crop_table import crop_cohort
from demur.training.crossval import Fitted, OutOfFold, train_members, with_given_boxes
from demur.training.finder import FinderTrainer
from demur.training.freeze import freeze, network_of
from demur.training.members import Trainer, check_resources, loose_crops
from demur.training.partitions import Partition, fold_tests, partitions, plan_sites
from demur.training.trunks import store_frame_trunk, store_trunks

_HIGHEST_MI = 0.05
_TEST_PREDICTIONS, _SITE_PREDICTIONS = "test_predictions.csv", "site_predictions.csv"


def _capacity(trainer: Trainer, final: Partition) -> list[str]:
    """Counted as certification will count: one case per patient, of those that set the thresholds."""
    cases, recipe = trainer.cases, trainer.recipe
    counted = cases.patients.independent & ~trainer.no_box
    if recipe.protocol == "holdout":
        counted &= np.isin(np.arange(len(cases)), final.stop)
    return capacity(int(cases.label[counted].sum()), int(counted.sum()), recipe.policy)


def _announce(trainer: Trainer, could: list[str], output: Output, notices: Notices) -> None:
    cases, recipe = trainer.cases, trainer.recipe
    shown = could if recipe.policy.kind in ("certified", "expected") else could[:1]
    say(f"Positive class: {', '.join(cases.positive)}. Thresholds will rest on " + "\n".join(shown))
    if whole_frames := trainer.no_box.sum():
        notices.add(
            f"{whole_frames} cases have no box. They train as whole images, but set no threshold and go to review. "
            f"Add {option('cropped', True)} if they are crops of the lesion."
        )
    elif cases.cohort.boxed and not trainer.needs_box:
        notices.add(f"Only {cases.cohort.boxed} of {len(cases)} cases have a box, so this is a model of whole images.")
    if recipe.weights == "random":
        notices.add(RANDOM_WEIGHTS)
    content = trainer.table.content_of(trainer.table.rows_of(cases.row)[0], trainer.table.crops)
    run_key = content_key(content, cases.class_index.tolist(), cases.group.tolist(), recipe.model_dump_json())
    if output.differs_from_unfinished_run(run_key):
        notices.add(
            "The cohort or the recipe has changed since the unfinished run here. Only work that the change can't "
            "affect is reused."
        )


def _gradcam_panel(trainer: Trainer, fold: Fitted) -> Panel:
    """The paper's Figure 5: four seeded picks from the first fold, explained by that fold's members."""
    cases, answers = trainer.cases.take(fold.part.test), fold.decide(fold.part.test)
    label, called, information = cases.label, answers.probability >= 0.5, answers.mutual_information
    kinds = {
        "True negative": ~label & ~called,
        "True positive": label & called,
        "Mistake": label != called,
        "High mutual information": information >= max(float(np.quantile(information, 1 - _HIGHEST_MI)), 1e-12),
    }
    explain, panel = Explainer(network_of(fold.jobs), trainer.runtime, fold.decider.calibration.scalings), []
    for title, chosen in kinds.items():
        case = int(np.argmax(chosen))  # The key order is a seeded shuffle.
        view, towards = cases.cohort.views[case][0], [cases.classes.index(answers.predicted_class[case])]
        if not chosen.any() or is_slide(view.path):
            continue
        if shown := explain(view, towards, trainer.recipe.explain == "ensemble"):
            truth = "positive" if label[case] else "negative"
            caption = f"{title}\n{truth}, p = {answers.probability[case]:.2f}, MI = {information[case]:.3f}"
            panel.append((caption, [shown.crop, shown.overlay]))
    return panel


def _test_final_model(
    trainer: Trainer, test: CheckedCohort, kept: list[str], staging: Path, notices: Notices
) -> FrozenTest:
    """The saved model, loaded as any user would load it."""
    loaded = Predictor.load(staging / "model", trainer.runtime.device, trainer.runtime.precision)
    predictor, cohort = replace(loaded, cropped=trainer.cropped).for_cohort(test.cohort, notices)
    scored = ScoredCohort(predictor, test, score_cases(predictor, cohort, trainer.cache.root, notices))
    if loaded.finds:
        notices.add(f"Your test split tests the certificate for {scored.certificate.scope.cases}.")
    decisions = scored.decider.decide(scored.measured)
    write_csv(
        with_cohort_columns(table_in_input_order(test, decisions, loaded.card), test, kept), staging / _TEST_PREDICTIONS
    )
    return frozen_test(scored.triaged(decisions), scored.certificate)


@dataclass(frozen=True)
class _Request:
    """What is asked of the outputs."""

    about: Named
    asked: Questions
    kept: list[str]
    images: bool


def _study(
    trainer: Trainer,
    finders: FinderTrainer | None,
    test: CheckedCohort | None,
    output: Output,
    notices: Notices,
    request: _Request,
) -> Result:
    recipe, images, everyone = trainer.recipe, request.images, finders.frames.cases if finders else trainer.cases
    by_site = plan_sites(everyone, recipe, notices)
    studies = [partitions(everyone, recipe, fold_tests(everyone, recipe)), *by_site.studies.values()]
    of_members = [[part.among(everyone.cohort.has_box) for part in parts] for parts in studies] if finders else studies
    could = _capacity(trainer, of_members[0][-1])
    _announce(trainer, could, output, notices)
    members = train_members(trainer, of_members)
    given = [Validated.of(with_given_boxes(trainer, members[0], runtime), recipe) for runtime in trainer.runtimes]
    without_site = {
        name: with_given_boxes(trainer, parts, trainer.runtime)
        for name, parts in zip(by_site.studies, members[1:], strict=True)
    }
    finding = finders and found_results(finders, studies, members, list(by_site.studies), images)

    say("Calibrated. Writing the model and the report.")
    (study, tested, cases, _), staging = given[0], output.staging
    certificates = [own.certificate for own in (*given, *(finding.validated if finding else ()))]
    finder, sources = finding.finder if finding else None, sources_of(trainer.cases.cohort)
    card = freeze(trainer, study.final, certificates, finder, request.about, sources, staging / "model")

    def table_of(own: OutOfFold, **more: Floats) -> pd.DataFrame:
        table = table_in_input_order(own.cases, own.decisions, card, own.fold)
        more = {name: column[own.cases.input_order] for name, column in more.items()}
        return with_cohort_columns(table.assign(**more), own.cases, request.kept)

    sites, left_out = left_out_sites(without_site, by_site.untested, recipe)
    if left_out:
        write_csv(table_of(left_out), staging / _SITE_PREDICTIONS)
    for name, (own, overlap) in finding.tables.items() if finding else ():
        write_csv(table_of(own, iou=overlap), staging / name)

    uncalibrated = positive_share(softmax(tested.logits, axis=2), tested.cases.positive_indices).mean(axis=1)
    external = left_out if left_out and len(left_out.cases) == len(tested.cases) else None
    compared = Triaged.of(external.cases, external.decisions) if external else cases
    found = Development(
        **given[0].findings(recipe),
        **study_of(tested.cases, cases, request.asked, sites, compared).fields(),
        compared_left_out=external is not None,
        found_boxes=finding.findings if finding else None,
        policies=both_policies(given[0].trials, recipe.policy, recipe.members * recipe.passes),
        folds=classification_by_fold(given[0].trials),
        uncalibrated=headline(cases.with_probability(uncalibrated)),
        test=_test_final_model(trainer, test, request.kept, staging, notices) if test else None,
        histories=[job.history for fitted in (*study.folds, study.final) for job in fitted.jobs],
        capacity=could,
    )
    report = training_report(
        found,
        cases,
        uncalibrated,
        (compared, other_columns(tested.cases.cohort)),
        card,
        recipe,
        _gradcam_panel(trainer, study.folds[0]) if images else [],
        finding.misses if finding else [],
    )
    every_case = with_found_cases(tested, finding.validated[0].tested) if finding else tested
    return publish(output, "train", found, report, notices, table_of(every_case), images)


@command(TrainOptions)
def train(options: TrainOptions) -> Result:
    """Write `out/model`, the out-of-fold predictions and a report. Run it again to resume after a break."""
    plan, notices, store = load_recipe(options.recipe, options.overrides), Notices(), Cache(options.cache)
    check_resources(plan, options.cluster)
    sources, naming = named_inputs(options.cohort, options, options.site)
    asked, about = questions(options), model_name(options)
    written = "model", "summary.html", _TEST_PREDICTIONS, _SITE_PREDICTIONS, FOUND_PREDICTIONS, FOUND_SITE_PREDICTIONS
    inputs = [*paths_among([*sources, options.no_lesion]), *recipe_files(options.recipe, plan)]
    with output_folder(options.out, inputs, options.force, written) as output, store.in_use() as scratch:
        read = read_cohort(
            sources,
            ReadOptions.of(options),
            notices,
            Purpose(names(options.positive), mask_components=plan.mask_cases == "components", naming=naming),
        )
        empty = read_empty_frames(options.no_lesion, plan.find_lesions, notices)
        output.spare(read.files | (empty.files if empty else set()))
        if plan.find_lesions:
            check_can_find(read, options.cropped)
        refuse_chosen(read.cases.id, read.extra)
        check_classes_early(read, names(options.positive))
        notices.add(*asked.check(other_columns(read)))
        request = _Request(about, asked, kept_columns(read.extra, names(options.keep)), options.images)
        trunks = store_trunks(plan, store, notices)
        finder_trunk = store_frame_trunk(plan, plan.finder.size, store, notices) if plan.find_lesions else None
        crops = [trunk.spec.crop for trunk in (*trunks, finder_trunk) if trunk]
        crops += loose_crops(plan, trunks) if read.boxed else []
        checks, table = crop_cohort(read, crops, plan.slides, scratch)
        checked = training_cases(read, checks, names(options.positive), plan.seed, options.skip_bad, notices)
        development, test = set_test_split_aside(checked, plan.test_split, notices)
        boxed = development.take(development.cohort.has_box) if finder_trunk else development
        trainer = Trainer(boxed, table, plan, trunks, store, options.cluster, options.cropped)
        finders = None
        if finder_trunk:
            finders = finder_trainer(trainer, finder_trunk, development, table, empty, options.skip_bad, notices)
        return _study(trainer, finders, test, output, notices, request)
