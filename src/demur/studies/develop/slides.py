"""The part of `train` that learns from slides, or from bags of their tiles' features."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from demur.arguments import names
from demur.data.bags import Encoder
from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.checked import set_test_split_aside, training_cases, training_outcome
from demur.data.cohort import Cohort
from demur.data.exams import Per, joined
from demur.data.labels import listed
from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.io.slides import is_slide
from demur.io.tables.covariates import with_values
from demur.model.bags import BagReader, BagScorer, commonest_encoder
from demur.model.card import Inputs
from demur.model.networks import Extractor, StoredNetwork
from demur.model.predictor import RANDOM_WEIGHTS
from demur.model.runtime import PLAIN, Runtime
from demur.model.specs import HeadSpec, Member
from demur.model.table import IMAGE_TABLE
from demur.progress import say, track
from demur.report.findings.study import sources_of
from demur.report.page import Block, Chart, Gallery, Section
from demur.report.slides import heat_maps, is_at_hand, tile_scores, top_tiles
from demur.studies.develop.exams import images_table
from demur.studies.develop.results import Developed, Request, announce_capacity
from demur.studies.develop.scopes import Validated
from demur.training.bags import BagTable, BagTrainer
from demur.training.crossval import Fitted, cross_validate
from demur.training.exams import TrainingExams
from demur.training.freeze import Networks, freeze
from demur.training.members import local_runtime
from demur.training.partitions import fold_tests, partitions, plan_sites
from demur.training.trunks import StoredTrunk, store_trunks


class _Source(NamedTuple):
    """Where the vectors come from. Features have no trunk."""

    read: BagReader
    trunks: Sequence[StoredTrunk]
    runtime: Runtime


def _source(cohort: Cohort, request: Request) -> _Source:
    recipe, notices = request.recipe, request.run.notices
    views = [view for own in cohort.views for view in own]
    if encoder := commonest_encoder(cohort):
        say(f"The features have {encoder}.")
        return _Source(BagReader(encoder, None, recipe.slides), [], PLAIN)
    trunks, runtime = store_trunks(recipe, request.cache, notices), local_runtime(recipe, None)
    if recipe.weights == "random":
        notices.add(RANDOM_WEIGHTS)
    trunk, runtime = trunks[0], PLAIN if runtime.on_cpu and recipe.precision == "auto" else runtime
    has_a_scale = "mpp" in recipe.slides.model_fields_set or any(is_slide(view.path) for view in views)
    microns = recipe.slides.tile * recipe.slides.mpp if has_a_scale else None
    encoder = Encoder(width=trunk.spec.channels, name=trunk.spec.architecture, tile_microns=microns)
    extractor = Extractor(trunk.frozen(runtime), trunk.digest, 1, runtime)
    return _Source(BagReader(encoder, extractor, recipe.slides, request.cache), trunks, runtime)


def _networks(final: BagScorer, source: _Source, recipe: Recipe, scratch: Path) -> Networks:
    files = [scratch / f"bag-head-{number}.safetensors" for number in range(len(final.heads))]
    for head, file in zip(final.heads, files, strict=True):
        head.save(file)
    width, classes = final.heads[0].of_tiles.shape
    spec = HeadSpec(kind="bag", channels=width, grid=1, classes=classes, hidden=0, dropout=(0, 0))
    members = [Member(trunk=0, head=spec, views=["plain"], seed=recipe.seed_of(own)) for own in range(len(files))]
    stored = StoredNetwork([own.spec for own in source.trunks], [own.file for own in source.trunks], members, files)
    inputs = Inputs(
        trained_on_boxes=False, mask_cases=recipe.mask_cases, slides=recipe.slides, encoder=source.read.encoder
    )
    return Networks(stored, inputs, source.runtime)


def _heat_maps(trainer: BagTrainer, fold: Fitted, scorer: BagScorer, source: _Source, request: Request) -> Section:
    """Of the first fold's surest positive and its worst mistake. A thumbnail is a whole image, and may show a label."""
    run, cases, answers = request.run, trainer.cases.take(fold.part.test), fold.decide(fold.part.test)
    error = np.abs(answers.probability - cases.label)
    picks = {"The surest positive": np.argmin(np.where(cases.label, error, 2)), "The worst mistake": np.argmax(error)}
    blocks: list[Block] = []
    for number, (title, case) in enumerate(picks.items() if run.images else (), 1):
        view, row = answers.region[case].view, cases.cohort.cases.iloc[case]
        for tiles in scorer.score([source.read(view)]).tile_maps if view else ():
            caption = (
                f"{title} of the first fold: {row.id}, {row.label}, p = {answers.probability[case]:.2f}. Yellow tiles "
                "speak for the positive class, and orange ones were set aside. The map is qualitative."
            )
            hidden = is_at_hand(tiles.view) and not run.whole_images
            draw = partial(heat_maps, View(Path()) if hidden else tiles.view, tiles.layout, tile_scores(tiles))
            blocks += [Chart(f"slide_{number}", caption, draw), Gallery("Its top tiles.", top_tiles(tiles))]
    return Section("Heat maps", blocks)


def _checks_of_slides(read: Cohort, table: BagTable) -> list[CaseCheck]:
    """Of the cases as they were `read`, before they were joined."""
    checks: dict[str, list[ViewCheck]] = {name: [] for name in read.cases.id}
    for view, check, _ in chain.from_iterable(table.read):
        if view.part:
            checks[view.part.id].append(check)
    return [CaseCheck(tuple(own)) for own in checks.values()]


def develop_on_slides(read: Cohort, request: Request, scratch: Path) -> Developed:
    options, recipe, run = request.options, request.recipe, request.run
    if options.cluster or options.no_lesion is not None:
        raise InputError(f"The recipe {recipe.name} takes neither {option('cluster')} nor {option('no_lesion')}.")
    positive = [name for name, is_so in training_outcome(read, names(options.positive)).items() if is_so]
    cohort = with_values(joined(read, cast(Per, options.per), positive), recipe.inputs)
    labels = (sorted({view.part.label for view in views if view.part} - {""}) for views in cohort.views)
    if mixed := [
        f"{case.id} ({listed(own)}: {case.label})"
        for case, own in zip(cohort.cases.itertuples(), labels, strict=True)
        if own[1:]
    ]:
        run.notices.add(
            f"{len(mixed)} cases have slides of several classes, and take a positive one if they have one, or else the "
            f"first by name, such as {min(mixed)}."
        )
    source = _source(cohort, request)
    bags = (map(source.read, views) for views in track(cohort.views, "Reading slides", len(cohort)))
    table = BagTable.of(bags, source.read.encoder.width, scratch / "bags")
    present = [name for name in positive if name in set(cohort.cases.label)]
    checked = training_cases(cohort, table.checks, present or positive, recipe.seed, options.skip_bad, run.notices)
    cases, test = set_test_split_aside(checked, recipe.test_split, run.notices)

    by_site, parts = plan_sites(cases, recipe, run.notices), partitions(cases, recipe, fold_tests(cases, recipe))
    could = announce_capacity(cases, np.full(len(cases), True), recipe, parts[-1])
    trainer = BagTrainer(cases, table, recipe)
    held_out, scorers = trainer.train(parts)
    given = Validated.of(cross_validate(cases, recipe, source.runtime, held_out), recipe)
    without_sites = [cross_validate(cases, recipe, source.runtime, trainer.train(own)[0]) for own in by_site.studies]

    say("Calibrated. Writing the model and the report.")
    networks, folder = _networks(scorers[-1], source, recipe, scratch), run.output.staging / "model"
    origin = request.about, sources_of(cases.cohort)
    card = freeze(cases, recipe, networks, given.study.final, [given.certificate], *origin, folder)
    if options.per != "image":
        exams = TrainingExams.of(cases, read, _checks_of_slides(read, table), np.full(len(read), True))
        run.write(images_table(exams.images_tested(given.study.folds), exams, card), IMAGE_TABLE)
    pictures = _heat_maps(trainer, given.study.folds[0], scorers[0], source, request)
    return Developed(card, source.runtime, given, without_sites, by_site.untested, could, test, pictures)
