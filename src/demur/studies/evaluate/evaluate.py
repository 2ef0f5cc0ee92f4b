"""`demur evaluate`: the external test of a frozen model."""

import numpy as np
from PIL import Image

from demur.arguments import command, names
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.problems import refuse_chosen
from demur.errors import InputError
from demur.io.loading import load_view
from demur.io.reading import paths_among
from demur.io.rows import ReadOptions
from demur.io.slides import is_slide
from demur.model.card import ModelCard
from demur.model.decisions import Decisions
from demur.model.found import as_placed
from demur.model.loaded import predictor_of
from demur.model.predictor import NO_FINDER, Predictor
from demur.model.table import table_in_input_order
from demur.options import EvaluateOptions
from demur.progress import Notices
from demur.report.findings.cases import Triaged
from demur.report.findings.performance import frozen_test
from demur.report.findings.sequential import Arrivals, sequential_test, with_sequential_verdicts
from demur.report.findings.sites import one_policy_at_each
from demur.stats.arrays import Words
from demur.studies.evaluate.report import Evaluation, evaluation_report
from demur.studies.evaluate.robustness import disturbed_results
from demur.studies.folders import output_folder
from demur.studies.output import Result, kept_columns, publish, with_cohort_columns
from demur.studies.scored import (
    cohort_outcome,
    contradiction,
    keep_boxed,
    keep_labelled,
    refuse_doubtful_labels,
    require_labels,
    score_cohort,
)
from demur.studies.study import named_inputs, other_columns, questions, study_of

_GALLERY = 12


def _mistakes(predictor: Predictor, cohort: Cohort, cases: Triaged, placements: Words) -> list[tuple[Image.Image, str]]:
    crop, pictures = predictor.scorer.crops[0], []
    wrong = np.flatnonzero(cases.wrong & cases.has_score)
    for row in wrong[np.argsort(-np.abs(cases.probability[wrong] - 0.5), kind="stable")][:_GALLERY]:
        view, case = as_placed(cohort.views[row][0], placements[row]), cohort.cases.iloc[row]
        if not is_slide(view.path) and (crops := load_view(view, [crop])[1]):
            tier = getattr(predictor.card.wording, cases.tier[row])
            caption = f"{case.id}: {case.label}, p = {cases.probability[row]:.2f}. {tier}."
            pictures.append((Image.fromarray(crops[crop].squeeze()), caption))
    return pictures


def _overlap_warnings(card: ModelCard, checked: CheckedCohort) -> list[str]:
    sets = {"training set": card.training_images, "set that it was adapted on": card.adaptation_images}
    return [
        f"Warning: {count} of these {len(checked)} cases have an image that was in the model's {name}. "
        "This is not an external test, and the results are too good."
        for name, fingerprints in sets.items()
        if (count := int(checked.seen_in(fingerprints).sum()))
    ]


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
                "--sequential, list the cases in their order of arrival."
            )
        notices.add("Each patient's first row stands for them. Keep the rows in their order of arrival, and only add.")
    return Arrivals(everyone.label, ~everyone.label & (labels != ""), decisions.tier)[first]


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Result:
    """Test a model as it is, on labelled cases from elsewhere."""
    sources, naming = named_inputs(options.cohort, options, options.site)
    asked = questions(options)
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    if options.resize and any(crop.resize != options.resize for crop in predictor.scorer.crops):
        predictor = predictor.resized(options.resize)
        notices.add(
            f"Crops are resized by {options.resize}, as asked, which is not how the model was trained or how "
            "predict cuts them."
        )
    with output_folder(options.out, paths_among([*sources, predictor.path]), options.force, ["summary.html"]) as output:
        read = predictor.read(
            sources,
            ReadOptions.of(options),
            notices,
            skip_bad=options.skip_bad,
            positive=names(options.positive),
            naming=naming,
        )
        output.spare(read.files)
        refuse_chosen(read.cases.id, read.extra)
        if options.sequential and len(read.sites) > 1:
            raise InputError("--sequential follows one site's arrivals. Test each site on its own.")
        require_labels(read)
        if options.sequential:
            refuse_doubtful_labels(read, predictor.card)
        read, left_out = (read, []) if options.sequential else keep_labelled(read, options.skip_bad, notices)
        read, unboxed = keep_boxed(read, notices) if predictor.finds and not options.find else (read, [])
        notices.add(*asked.check(other_columns(read)))
        kept = kept_columns(read.extra, names(options.keep))
        as_read = read
        if options.find and not predictor.finds:
            raise InputError(NO_FINDER)
        predictor, read = predictor.for_cohort(read.without_boxes() if options.find else read, notices)
        card = predictor.card
        outcome = cohort_outcome(read, card, names(options.positive))
        if flipped := contradiction(outcome, card):
            notices.add(flipped)
        everyone, measured = score_cohort(predictor, read, outcome, left_out + unboxed, options.cache, notices)
        decisions, awaited = predictor.decider.decide(measured), (everyone.cohort.cases.label == "").to_numpy()
        checked = everyone.without(awaited, "missing_label", "Its label is awaited.")
        cases = Triaged.of(checked, decisions[~awaited])
        test, so_far = frozen_test(cases, card), None
        if options.sequential:
            so_far = sequential_test(
                _arrivals(everyone, decisions, notices), card.policy, card.policy_settings.rule_out.ceiling
            )
            test = with_sequential_verdicts(test, so_far)
        sites = one_policy_at_each(
            cases, checked.cohort.cases.site.to_numpy(), card.policy, card.policy_settings.rule_out.ceiling
        )
        found = Evaluation(
            **test.fields(),
            **study_of(checked, cases, asked, sites).fields(),
            model=predictor.id,
            policy=card.policy,
            development=card.provenance.performance,
            warnings=_overlap_warnings(card, everyone),
            sequential=so_far,
            robustness=disturbed_results(predictor, checked, as_read) if options.robustness else [],
        )
        mistakes = _mistakes(predictor, checked.cohort, cases, decisions.placement[~awaited]) if options.images else []
        report = evaluation_report(found, cases, other_columns(checked.cohort), card, mistakes)
        table = with_cohort_columns(table_in_input_order(everyone, decisions, card.classes), everyone, kept)
        return publish(output, "evaluate", found, report, notices, table, options.images, predictor.boxes)
