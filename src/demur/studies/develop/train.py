"""`demur train`: cross-validate, calibrate, set the policy and freeze a model."""

from pathlib import Path

import numpy as np

from demur.arguments import command, names
from demur.data.checked import CheckedCohort, check_classes_early, refuse_chosen, set_test_split_aside, training_cases
from demur.data.cohort import Cohort
from demur.data.settings import load_recipe
from demur.errors import InputError, option
from demur.files import content_key
from demur.io.formats import is_bag
from demur.io.tables.covariates import with_values
from demur.io.tables.table import key
from demur.model.cache import Cache
from demur.model.explain import Explainer
from demur.model.predictor import RANDOM_WEIGHTS
from demur.model.runtime import Runtime
from demur.model.table import IMAGE_TABLE
from demur.options import TrainOptions
from demur.progress import say, working
from demur.report.findings.study import sources_of
from demur.studies.develop.exams import check_teaching, images_table, training_exams
from demur.studies.develop.finder import (
    FOUND_FILES,
    FindBoxes,
    box_search,
    frames_without_a_lesion,
    ready_to_find,
    with_found_cases,
)
from demur.studies.develop.report import Panel, training_section
from demur.studies.develop.results import (
    SITE_PREDICTIONS,
    TEST_PREDICTIONS,
    Developed,
    Request,
    announce_capacity,
    publish,
)
from demur.studies.develop.scopes import Validated
from demur.studies.develop.slides import develop_on_slides
from demur.studies.output import Result, Run, kept_columns, started
from demur.studies.study import model_name, named_inputs, other_columns, questions, read_for_recipe, recipe_files
from demur.training.crop_table import crop_cohort
from demur.training.crossval import CrossValidation, Fitted, train_members, with_given_boxes
from demur.training.exams import TrainingExams
from demur.training.freeze import Networks, freeze, inputs_of, network_of
from demur.training.members import Trainer, check_resources, loose_crops
from demur.training.partitions import fold_tests, partitions, plan_sites
from demur.training.results import Results
from demur.training.trunks import store_trunks

_HIGHEST_MI = 0.05


def _announce(trainer: Trainer, run: Run) -> None:
    cases, recipe, notices = trainer.cases, trainer.recipe, run.notices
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


def _study(
    trainer: Trainer,
    find: FindBoxes | None,
    everyone: CheckedCohort,
    exams: TrainingExams | None,
    test: CheckedCohort | None,
    request: Request,
) -> Developed:
    """`everyone` are the cases that get a decision. If they are `exams`, the trainer has some of their images."""
    recipe, run = trainer.recipe, request.run
    by_site = plan_sites(everyone, recipe, run.notices)
    studies = [partitions(everyone, recipe, fold_tests(everyone, recipe)), *by_site.studies]
    as_given = everyone.cohort.has_box if find else np.full(len(everyone), True)
    of_members = of_given = [[part.among(as_given) for part in parts] for parts in studies]
    given_exams = exams and exams.take(as_given)
    if given_exams:
        of_members = [list(map(given_exams.for_networks, parts)) for parts in of_given]
        check_teaching(trainer.cases, [part for parts in of_members for part in parts])
    no_box = np.full(as_given.sum(), False) if exams else trainer.no_box
    could = announce_capacity(everyone.take(as_given), ~no_box, recipe, of_given[0][-1])
    _announce(trainer, run)
    members = train_members(trainer, of_members)

    def validated(number: int, runtime: Runtime) -> CrossValidation:
        if given_exams:
            return given_exams.cross_validate(trainer, of_given[number], members[number], runtime)
        return with_given_boxes(trainer, members[number], runtime)

    given = [Validated.of(validated(0, runtime), recipe) for runtime in trainer.runtimes]
    without_sites = [validated(number, trainer.runtime) for number in range(1, len(studies))]
    finding = find(studies, members) if find else None

    say("Calibrated. Writing the model and the report.")
    study, folder = given[0].study, run.output.staging / "model"
    certificates = [own.certificate for own in (*given, *(finding.validated if finding else ()))]
    finder = finding.network if finding else None
    networks = Networks(network_of(study.final.jobs), inputs_of(trainer), trainer.runtime, finder)
    origin = request.about, sources_of(trainer.cases.cohort)
    card = freeze(trainer.cases, recipe, networks, study.final, certificates, *origin, folder, everyone.fingerprints)
    images, first_fold = trainer.cases, study.folds[0]
    if exams and given_exams:
        by_image = given_exams.images_tested(study.folds)
        if finding:
            searched = exams.images_tested(finding.validated[0].study.folds)
            by_image = with_found_cases(by_image, searched, as_given[exams.exam_of])
        run.write(images_table(by_image, exams, card), IMAGE_TABLE)
        images, first_fold = given_exams.images, given_exams.by_image(first_fold, only_teaching=True)
    histories = [job.history for fitted in (*study.folds, study.final) for job in fitted.jobs]
    pictures = training_section(histories, recipe, _gradcam_panel(trainer, images, first_fold, run))
    return Developed(
        card, trainer.runtime, given[0], without_sites, by_site.untested, could, test, pictures, histories, finding
    )


def _develop_on_images(read: Cohort, request: Request, scratch: Path) -> Developed:
    options, plan, store, run = request.options, request.recipe, request.cache, request.run
    if bags := [view.path.name for views in read.views for view in views if is_bag(view.path)]:
        raise InputError(
            f"{bags[0]} holds arrays, and no picture. A slide's features need {option('recipe', 'slides')}."
        )
    read, notices = with_values(read, plan.inputs) if options.per == "image" else read, run.notices
    empty = frames_without_a_lesion(options, plan, read, run)
    with working("Preparing the pretrained network"):
        trunks = store_trunks(plan, store, notices)
        search = box_search(plan, read, trunks[0], empty) if plan.find_lesions else None
    crops = [trunk.spec.crop for trunk in trunks] + (search.crops if search else [])
    crops += loose_crops(plan, trunks) if read.boxed else []
    results = Results(store)
    checks, table = crop_cohort(read, crops, plan.slides, scratch, results)
    if options.per == "image":
        checked = training_cases(read, checks, names(options.positive), plan.seed, options.skip_bad, notices)
        (development, test), exams = set_test_split_aside(checked, plan.test_split, notices), None
        teaching = development.take(development.cohort.has_box) if search else development
    else:
        exams, test = training_exams(read, checks, options, plan, notices)
        development, teaching = exams.cases, exams.images.take(exams.teaches)
    trainer = Trainer(teaching, table, plan, trunks, store, options.cluster, options.cropped, results)
    find = ready_to_find(search, trainer, development, exams, options.skip_bad, run) if search else None
    return _study(trainer, find, development, exams, test, request)


@command(TrainOptions)
def train(options: TrainOptions) -> Result:
    """Write `out/model`, the out-of-fold predictions and a report. Run it again to resume after a break."""
    plan, store = load_recipe(options.recipe, options.overrides), Cache(options.cache)
    if variables := [own.strip() for text in names(options.inputs) for own in text.split(",") if own.strip()]:
        plan = plan.model_copy(update={"inputs": list({key(own): own for own in variables}.values())})
    check_resources(plan, options)
    sources, naming = named_inputs(options.cohort, options, options.site)
    asked, about = questions(options), model_name(options)
    written = "model", "summary.html", TEST_PREDICTIONS, SITE_PREDICTIONS, IMAGE_TABLE, *FOUND_FILES
    inputs = [*sources, options.no_lesion, *recipe_files(options.recipe, plan)]
    with started("train", options, inputs, *written) as run, store.in_use() as scratch:
        read = read_for_recipe(run, sources, options, plan, naming)
        refuse_chosen(read.cases.id, read.extra)
        check_classes_early(read, names(options.positive))
        run.notices.add(*asked.check(other_columns(read)))
        request = Request(options, plan, store, about, asked, kept_columns(read.extra, names(options.keep)), run)
        develop = develop_on_slides if plan.method == "bags" else _develop_on_images
        return publish(develop(read, request, scratch), request)
