"""`demur evaluate`: the external test of a frozen model."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from demur.arguments import command, names
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort, Problem
from demur.data.labels import listed
from demur.errors import InputError, option
from demur.model.decide import Decisions
from demur.model.predictor import Predictor
from demur.model.table import table_in_input_order
from demur.options import EvaluateOptions
from demur.progress import Notices
from demur.report.findings.performance import Triaged, frozen_test
from demur.report.findings.sequential import Arrivals, sequential_test, with_sequential_verdicts
from demur.stats.arrays import Words
from demur.stats.policy import size_notice
from demur.studies.evaluate.report import Evaluation, evaluation_report
from demur.studies.evaluate.robustness import disturbed_results
from demur.studies.output import Result, Run, kept_columns, with_cohort_columns
from demur.studies.scored import ScoredCohort, cohort_outcome, model_and_cohort, require_labels, score_cohort
from demur.studies.study import at_each_site, other_columns, questions, study_of, unblinded

_GALLERY = 12


def _mistakes(
    predictor: Predictor, cohort: Cohort, cases: Triaged, regions: Words, run: Run
) -> list[tuple[Image.Image, str]]:
    if predictor.bags:
        return []
    crop, pictures = predictor.scorer.crops[0], []
    wrong = np.flatnonzero(cases.wrong & cases.has_score)
    for row in wrong[np.argsort(-np.abs(cases.probability[wrong] - 0.5), kind="stable")][:_GALLERY]:
        view, case = regions[row].placed(cohort.views[row][0]), cohort.cases.iloc[row]
        if shown := run.crop_to_show(view, crop):
            tier = getattr(predictor.card.wording, cases.tier[row])
            answer = "no lesion found" if cases.nothing_found[row] else f"p = {cases.probability[row]:.2f}"
            caption = f"{case.id}: {case.label}, {answer}. {tier}."
            pictures.append((shown, caption))
    return pictures


def _boxed_only(cohort: Cohort, notices: Notices) -> tuple[Cohort, list[Problem]]:
    """Where most cases have a box, without those in which the model would find one, under another certificate."""
    kept = cohort.has_box | [any(view.fault for view in views) for views in cohort.views]
    if 2 * cohort.boxed <= len(cohort) or kept.all():
        return cohort, []
    ids = cohort.cases.id[~kept].tolist()
    notices.add(
        f"{len(ids)} cases have no box and are left out, as the model would decide them by its certificate for "
        f"found boxes: {listed(ids)}. {option('find', True)} tests that certificate, on every case."
    )
    return cohort.take(kept), [Problem(name, "no_box", "It falls under the other certificate.") for name in ids]


def _arrivals(everyone: CheckedCohort, decisions: Decisions, notices: Notices) -> Arrivals:
    """A patient's first row stands for them, as a seeded draw could change when their next case arrives."""
    rows = everyone.input_order[~everyone.patients.unattributed[everyone.input_order]]
    first = rows[np.sort(np.unique(everyone.group[rows], return_index=True)[1])]
    labels = everyone.cohort.cases.label.to_numpy()
    if len(first) < len(rows):
        is_sorted = np.sum(labels[rows][1:] != labels[rows][:-1]) < len(set(labels))
        if is_sorted and len(set(zip(everyone.group[rows], labels[rows], strict=True))) > len(first):
            raise InputError(
                "The rows are sorted by label, so the first row of a patient with several is no fair pick. For "
                f"{option('sequential', True)}, list the cases in their order of arrival."
            )
        notices.add("Each patient's first row stands for them. Keep the rows in their order of arrival, and only add.")
    known = ~everyone.unlabelled & ~unblinded(everyone.cohort.extra)
    return Arrivals(everyone.label & known, ~everyone.label & known, decisions.tier)[first]


def _tests(scored: ScoredCohort, sequential: bool, notices: Notices) -> dict[str, Any]:
    """The fields of an `Evaluation` that test the targets: in one look, or in a way that stays valid over many."""
    certificate, decisions = scored.certificate, scored.decisions
    test = frozen_test(scored.triaged(decisions), certificate)
    if not sequential:
        return test.fields() | {"sequential": None}
    arrivals = _arrivals(scored.cases, decisions, notices)
    so_far = sequential_test(arrivals, certificate.policy, certificate.settings.rule_out.ceiling)
    return with_sequential_verdicts(test, so_far).fields() | {"sequential": so_far}


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Result:
    """Test a model as it is, on labelled cases from elsewhere."""
    opening = model_and_cohort("evaluate", options, options.cohort, "summary.html", site=options.site)
    with opening as (run, predictor, read):
        asked, notices = questions(options), run.notices
        if predictor.bags and (options.resize or options.robustness):
            raise InputError(f"A model of slides takes neither {option('resize')} nor {option('robustness', True)}.")
        if options.resize and any(crop.resize != options.resize for crop in predictor.scorer.crops):
            predictor = predictor.resized(options.resize)
            notices.add(
                f"Crops are resized by {options.resize}, as asked, which is not how the model was trained or how "
                "predict cuts them."
            )
        if options.sequential and len(read.sites) > 1:
            raise InputError(f"{option('sequential', True)} follows one site's arrivals. Test each site on its own.")
        require_labels(read, options.sequential or options.skip_bad, notices)
        read, unboxed = _boxed_only(read, notices) if predictor.finds and not options.find else (read, [])
        notices.add(*asked.check(other_columns(read)))
        kept, outcome = kept_columns(read.extra, names(options.keep)), cohort_outcome(read, predictor.card, options)
        to_score = predictor.to_search(read) if options.find else read
        scored = score_cohort(predictor, to_score, outcome, options.cache, notices).with_settled_labels(
            options.skip_bad
        )
        scored = scored.new_to_the_model(predictor.card.provenance.images, "trained", notices)
        scored = scored.new_to_the_model(predictor.card.adaptation_images, "adapted", notices)
        notices.add(*scored.predictor.scope_notices(scored.scores))

        card, everyone, decisions = scored.card, scored.cases, scored.decisions
        notices.add(*size_notice(decisions.size_mm, card.certificate.policy.min_size_mm))
        checked = replace(scored.labelled, left_out=[*unboxed, *scored.labelled.left_out])
        triaged, site = scored.triaged(decisions), everyone.cohort.cases.site.to_numpy()
        cases, sites = triaged.labelled, at_each_site(triaged, site, card.certificate.policy, card.certificate.settings)
        found = Evaluation(
            **_tests(scored, options.sequential, notices),
            **study_of(checked, cases, asked, sites).fields(),
            model=predictor.id,
            policy=card.certificate.policy,
            development=card.certificate.performance if card.certificate.in_force else None,
            robustness=disturbed_results(scored.predictor, checked, read) if options.robustness else [],
        )
        regions = decisions.region[~everyone.unlabelled]
        mistakes = _mistakes(predictor, checked.cohort, cases, regions, run)
        report = evaluation_report(found, cases, other_columns(checked.cohort), card, mistakes)
        table = with_cohort_columns(table_in_input_order(everyone, decisions, card), everyone, kept)
        scored.write_images(run)
        return run.publish(found, report, table, card)
