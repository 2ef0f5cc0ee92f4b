"""The end of `train`, whatever it trained: the test split, the findings, the tables and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from demur.data.checked import CheckedCohort
from demur.data.recipe import Recipe
from demur.model.cache import Cache
from demur.model.card import ModelCard, Named
from demur.model.predictor import Predictor
from demur.model.runtime import Runtime
from demur.model.table import table_in_input_order
from demur.options import TrainOptions
from demur.progress import say, working
from demur.report.findings.breakdown import Questions
from demur.report.findings.performance import FrozenTest, Triaged, frozen_test, headline
from demur.report.findings.targets import capacity
from demur.report.page import Section
from demur.stats.arrays import Bools, Floats
from demur.stats.calibration import positive_share
from demur.stats.policy import size_notice
from demur.studies.develop.finder import FoundResults, with_found_cases
from demur.studies.develop.inputs import added_by_inputs
from demur.studies.develop.report import Development, both_policies, classification_by_fold, training_report
from demur.studies.develop.scopes import Validated, left_out_sites
from demur.studies.output import Result, Run, with_cohort_columns
from demur.studies.scored import ScoredCohort, score_cases
from demur.studies.study import other_columns, study_of
from demur.training.crossval import CrossValidation, OutOfFold
from demur.training.partitions import Partition

TEST_PREDICTIONS, SITE_PREDICTIONS = "test_predictions.csv", "site_predictions.csv"


class Request(NamedTuple):
    """What the user asked of `train`, and where the results go."""

    options: TrainOptions
    recipe: Recipe
    cache: Cache
    about: Named
    asked: Questions
    kept: list[str]
    run: Run


@dataclass(frozen=True)
class Developed:
    """A model that lies in the staging folder, with the studies behind it."""

    card: ModelCard
    runtime: Runtime
    given: Validated
    without_sites: Sequence[CrossValidation]
    untested_sites: Mapping[str, str]
    capacity: list[str]
    test: CheckedCohort | None
    pictures: Section
    """What the report shows of the members at work."""
    histories: list[list[dict[str, float]]] = field(default_factory=list)
    finding: FoundResults | None = None


def announce_capacity(cases: CheckedCohort, counts: Bools, recipe: Recipe, final: Partition) -> list[str]:
    """What can be certified, by one case for each patient among those that `counts` marks."""
    counted = cases.patients.independent & counts
    if recipe.protocol == "holdout":
        counted &= np.isin(np.arange(len(cases)), final.stop)
    could = capacity(int(cases.label[counted].sum()), int(counted.sum()), recipe.policy)
    shown = could if recipe.policy.kind in ("certified", "expected") else could[:1]
    say(f"Positive class: {', '.join(cases.positive)}. Thresholds will rest on " + "\n".join(shown))
    return could


def _test_final_model(test: CheckedCohort, runtime: Runtime, request: Request) -> FrozenTest:
    """The saved model, loaded as any user would load it."""
    run = request.run
    loaded = Predictor.load(run.output.staging / "model", runtime.device, runtime.precision)
    as_asked = replace(loaded, cropped=request.options.cropped, each_has_lesion=True)
    predictor, cohort = as_asked.for_cohort(test.cohort, run.notices)
    scored = ScoredCohort(predictor, test, score_cases(predictor, cohort, request.cache.root, run.notices))
    if loaded.finds:
        run.notices.add(f"Your test split tests the certificate for {scored.certificate.scope.cases}.")
    table = table_in_input_order(test, scored.decisions, loaded.card)
    run.write(with_cohort_columns(table, test, request.kept), TEST_PREDICTIONS)
    return frozen_test(scored.triaged(scored.decisions), scored.certificate)


@working("Working out the figures and their intervals")
def publish(model: Developed, request: Request) -> Result:
    recipe, run, card, finding = request.recipe, request.run, model.card, model.finding
    study, tested, cases, _ = model.given
    run.notices.add(*size_notice(cases.size_mm, recipe.policy.rule_in.min_size_mm))

    def table_of(own: OutOfFold, **more: Floats) -> pd.DataFrame:
        table = table_in_input_order(own.cases, own.decisions, card, own.fold)
        more = {name: column[own.cases.input_order] for name, column in more.items()}
        return with_cohort_columns(table.assign(**more), own.cases, request.kept)

    sites, left_out = left_out_sites(model.without_sites, model.untested_sites, recipe)
    if left_out:
        run.write(table_of(left_out), SITE_PREDICTIONS)
    for name, (own, columns) in finding.tables.items() if finding else ():
        run.write(table_of(own, **columns), name)

    uncalibrated = positive_share(softmax(tested.logits, axis=2), tested.cases.positive_indices).mean(axis=1)
    external = left_out if left_out and len(left_out.cases) == len(tested.cases) else None
    compared = Triaged.of(external.cases, external.decisions) if external else cases
    found = Development(
        **model.given.findings(recipe),
        **study_of(tested.cases, cases, request.asked, sites, compared).fields(),
        compared_left_out=external is not None,
        found_boxes=finding.findings if finding else None,
        inputs=added_by_inputs(study, cases),
        policies=both_policies(model.given.trials, recipe.policy, recipe.members * recipe.passes),
        folds=classification_by_fold(model.given.trials),
        uncalibrated=headline(cases.with_probability(uncalibrated)),
        test=_test_final_model(model.test, model.runtime, request) if model.test else None,
        histories=model.histories,
        capacity=model.capacity,
    )
    comparison, misses = (compared, other_columns(tested.cases.cohort)), finding.misses if finding else []
    report = training_report(found, cases, uncalibrated, comparison, card, recipe, model.pictures, misses)
    if finding:
        searched = finding.validated[0]
        tested = with_found_cases(tested, searched.tested, searched.study.cases.cohort.has_box)
    return run.publish(found, report, table_of(tested))
