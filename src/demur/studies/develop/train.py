"""`demur train`: cross-validate, calibrate, set the policy and freeze a model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.arguments import command, names
from demur.data.checked import CheckedCohort, check_classes_early, refuse_chosen, set_test_split_aside, training_cases
from demur.data.recipe import Recipe
from demur.data.settings import load_recipe
from demur.errors import option
from demur.files import content_key
from demur.model.cache import Cache
from demur.model.card import Named
from demur.model.explain import Explainer
from demur.model.predictor import RANDOM_WEIGHTS, Predictor
from demur.model.runtime import Runtime
from demur.model.table import IMAGE_TABLE, table_in_input_order
from demur.options import TrainOptions
from demur.progress import say
from demur.report.findings.breakdown import Questions
from demur.report.findings.performance import FrozenTest, Triaged, frozen_test, headline
from demur.report.findings.study import sources_of
from demur.report.findings.targets import capacity
from demur.stats.arrays import Bools, Floats
from demur.stats.calibration import positive_share
from demur.stats.policy import size_notice
from demur.studies.develop.exams import check_teaching, images_table, training_exams
from demur.studies.develop.finder import FOUND_FILES, FindBoxes, box_search, ready_to_find, with_found_cases
from demur.studies.develop.report import Development, Panel, both_policies, classification_by_fold, training_report
from demur.studies.develop.scopes import Validated, left_out_sites
from demur.studies.output import Result, Run, kept_columns, started, with_cohort_columns
from demur.studies.scored import ScoredCohort, score_cases
from demur.studies.study import (
    model_name,
    named_inputs,
    other_columns,
    questions,
    read_for_recipe,
    recipe_files,
    study_of,
)
from demur.training.crop_table import crop_cohort
from demur.training.crossval import CrossValidation, Fitted, OutOfFold, train_members, with_given_boxes
from demur.training.exams import TrainingExams
from demur.training.freeze import freeze, network_of
from demur.training.members import Trainer, check_resources, loose_crops
from demur.training.partitions import Partition, fold_tests, partitions, plan_sites
from demur.training.trunks import store_trunks

_HIGHEST_MI = 0.05
_TEST_PREDICTIONS, _SITE_PREDICTIONS = "test_predictions.csv", "site_predictions.csv"


def _capacity(cases: CheckedCohort, no_box: Bools, recipe: Recipe, final: Partition) -> list[str]:
    """Counted as certification will count: one case per patient, of those that set the thresholds."""
    counted = cases.patients.independent & ~no_box
    if recipe.protocol == "holdout":
        counted &= np.isin(np.arange(len(cases)), final.stop)
    return capacity(int(cases.label[counted].sum()), int(counted.sum()), recipe.policy)


def _announce(trainer: Trainer, could: list[str], run: Run) -> None:
    cases, recipe, notices = trainer.cases, trainer.recipe, run.notices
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
    if run.output.differs_from_unfinished_run(run_key):
        notices.add(
            "The cohort or the recipe has changed since the unfinished run here. Only work that the change can't "
            "affect is reused."
        )


def _gradcam_panel(trainer: Trainer, images: CheckedCohort, fold: Fitted, run: Run) -> Panel:
    """The paper's Figure 5: four seeded picks from the first fold, explained by that fold's members."""
    cases, answers = images.take(fold.part.test), fold.decide(fold.part.test)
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
        view = cases.cohort.views[case][0]
        if not (chosen.any() and answers.predicted_class[case]) or not run.crop_to_show(
            view, trainer.trunks[0].spec.crop
        ):
            continue
        towards = [cases.classes.index(answers.predicted_class[case])]
        if shown := explain(view, towards, trainer.recipe.explain == "ensemble"):
            truth = "positive" if label[case] else "negative"
            caption = f"{title}\n{truth}, p = {answers.probability[case]:.2f}, MI = {information[case]:.3f}"
            panel.append((caption, [shown.crop, shown.overlay]))
    return panel


def _test_final_model(trainer: Trainer, test: CheckedCohort, kept: list[str], run: Run) -> FrozenTest:
    """The saved model, loaded as any user would load it."""
    loaded = Predictor.load(run.output.staging / "model", trainer.runtime.device, trainer.runtime.precision)
    predictor, cohort = replace(loaded, cropped=trainer.cropped, each_has_lesion=True).for_cohort(
        test.cohort, run.notices
    )
    scored = ScoredCohort(predictor, test, score_cases(predictor, cohort, trainer.cache.root, run.notices))
    if loaded.finds:
        run.notices.add(f"Your test split tests the certificate for {scored.certificate.scope.cases}.")
    table = table_in_input_order(test, scored.decisions, loaded.card)
    run.write(with_cohort_columns(table, test, kept), _TEST_PREDICTIONS)
    return frozen_test(scored.triaged(scored.decisions), scored.certificate)


class _Outputs(NamedTuple):
    """What is asked of the outputs, and where they go."""

    about: Named
    asked: Questions
    kept: list[str]
    run: Run


def _study(
    trainer: Trainer,
    find: FindBoxes | None,
    everyone: CheckedCohort,
    exams: TrainingExams | None,
    test: CheckedCohort | None,
    request: _Outputs,
) -> Result:
    """`everyone` are the cases that get a decision. If they are `exams`, the trainer has some of their images."""
    recipe, run = trainer.recipe, request.run
    by_site = plan_sites(everyone, recipe, run.notices)
    studies = [partitions(everyone, recipe, fold_tests(everyone, recipe)), *by_site.studies.values()]
    as_given = everyone.cohort.has_box if find else np.full(len(everyone), True)
    of_members = of_given = [[part.among(as_given) for part in parts] for parts in studies]
    given_exams = exams and exams.take(as_given)
    if given_exams:
        of_members = [list(map(given_exams.for_networks, parts)) for parts in of_given]
        check_teaching(trainer.cases, [part for parts in of_members for part in parts])
    no_box = np.full(as_given.sum(), False) if exams else trainer.no_box
    could = _capacity(everyone.take(as_given), no_box, recipe, of_given[0][-1])
    _announce(trainer, could, run)
    members = train_members(trainer, of_members)

    def validated(number: int, runtime: Runtime) -> CrossValidation:
        if given_exams:
            return given_exams.cross_validate(trainer, of_given[number], members[number], runtime)
        return with_given_boxes(trainer, members[number], runtime)

    given = [Validated.of(validated(0, runtime), recipe) for runtime in trainer.runtimes]
    without_site = {name: validated(number, trainer.runtime) for number, name in enumerate(by_site.studies, 1)}
    finding = find(studies, members, list(by_site.studies)) if find else None

    say("Calibrated. Writing the model and the report.")
    study, tested, cases, _ = given[0]
    run.notices.add(*size_notice(cases.size_mm, recipe.policy.rule_in.min_size_mm))
    certificates = [own.certificate for own in (*given, *(finding.validated if finding else ()))]
    network, sources = finding.network if finding else None, sources_of(trainer.cases.cohort)
    folder = run.output.staging / "model"
    card = freeze(trainer, study.final, certificates, network, request.about, sources, folder, everyone.fingerprints)

    def table_of(own: OutOfFold, **more: Floats) -> pd.DataFrame:
        table = table_in_input_order(own.cases, own.decisions, card, own.fold)
        more = {name: column[own.cases.input_order] for name, column in more.items()}
        return with_cohort_columns(table.assign(**more), own.cases, request.kept)

    sites, left_out = left_out_sites(without_site, by_site.untested, recipe)
    if left_out:
        run.write(table_of(left_out), _SITE_PREDICTIONS)
    for name, (own, columns) in finding.tables.items() if finding else ():
        run.write(table_of(own, **columns), name)
    images, first_fold = trainer.cases, study.folds[0]
    if exams and given_exams:
        by_image = given_exams.images_tested(study.folds)
        if finding:
            searched = exams.images_tested(finding.validated[0].study.folds)
            by_image = with_found_cases(by_image, searched, as_given[exams.exam_of])
        run.write(images_table(by_image, exams, card), IMAGE_TABLE)
        images, first_fold = given_exams.images, given_exams.by_image(first_fold, only_teaching=True)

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
        test=_test_final_model(trainer, test, request.kept, run) if test else None,
        histories=[job.history for fitted in (*study.folds, study.final) for job in fitted.jobs],
        capacity=could,
    )
    panel, misses = _gradcam_panel(trainer, images, first_fold, run), finding.misses if finding else []
    comparison = compared, other_columns(tested.cases.cohort)
    report = training_report(found, cases, uncalibrated, comparison, card, recipe, panel, misses)
    every_case = with_found_cases(tested, finding.validated[0].tested, as_given) if finding else tested
    return run.publish(found, report, table_of(every_case))


@command(TrainOptions)
def train(options: TrainOptions) -> Result:
    """Write `out/model`, the out-of-fold predictions and a report. Run it again to resume after a break."""
    plan, store = load_recipe(options.recipe, options.overrides), Cache(options.cache)
    check_resources(plan, options)
    sources, naming = named_inputs(options.cohort, options, options.site)
    asked, about = questions(options), model_name(options)
    written = "model", "summary.html", _TEST_PREDICTIONS, _SITE_PREDICTIONS, IMAGE_TABLE, *FOUND_FILES
    inputs = [*sources, options.no_lesion, *recipe_files(options.recipe, plan)]
    with started("train", options, inputs, *written) as run, store.in_use() as scratch:
        read, notices = read_for_recipe(run, sources, options, plan, naming), run.notices
        refuse_chosen(read.cases.id, read.extra)
        check_classes_early(read, names(options.positive))
        notices.add(*asked.check(other_columns(read)))
        request = _Outputs(about, asked, kept_columns(read.extra, names(options.keep)), run)
        search = box_search(options, plan, read, store, run)
        trunks = store_trunks(plan, store, notices)
        crops = [trunk.spec.crop for trunk in trunks] + (search.crops if search else [])
        crops += loose_crops(plan, trunks) if read.boxed else []
        checks, table = crop_cohort(read, crops, plan.slides, scratch)
        if options.per == "image":
            checked = training_cases(read, checks, names(options.positive), plan.seed, options.skip_bad, notices)
            (development, test), exams = set_test_split_aside(checked, plan.test_split, notices), None
            teaching = development.take(development.cohort.has_box) if search else development
        else:
            exams, test = training_exams(read, checks, options, plan, notices)
            development, teaching = exams.cases, exams.images.take(exams.teaches)
        trainer = Trainer(teaching, table, plan, trunks, store, options.cluster, options.cropped)
        find = ready_to_find(search, trainer, development, exams, options.skip_bad, run) if search else None
        return _study(trainer, find, development, exams, test, request)
