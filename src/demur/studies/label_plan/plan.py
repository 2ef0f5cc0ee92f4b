"""`demur plan`: choose which cases to label, and say what they will probably certify."""

import numpy as np

from demur.arguments import command
from demur.data.checked import CheckedCohort
from demur.data.labels import listed
from demur.data.problems import refuse_chosen
from demur.errors import InputError, flag, option
from demur.io.reading import paths_among
from demur.io.tables.cells import write_csv
from demur.model.decide import Decisions
from demur.model.loaded import predictor_of
from demur.options import PlanOptions
from demur.progress import Notices
from demur.report.findings.study import sources_of
from demur.stats.chosen import stratum_of
from demur.stats.label_plan import Planner
from demur.studies.folders import output_folder
from demur.studies.label_plan.files import (
    PLAN_FILE,
    TO_LABEL,
    Plan,
    PlannedCase,
    PoolSample,
    content_of,
    refuse_to_lose_labels,
    to_label,
    write_plan,
)
from demur.studies.label_plan.forecast import Forecast, Planning, other_budgets, other_targets
from demur.studies.label_plan.next_step import command_line, sibling
from demur.studies.label_plan.report import planning_report
from demur.studies.output import Result, publish
from demur.studies.scored import score_cohort
from demur.studies.site_model import (
    before_any_site_map,
    inherited_settings,
    known_to_be_new,
    require_boxes,
    site_evidence,
    site_gate,
    site_scope,
)
from demur.studies.study import changed_policy, named_inputs

_POOL_KEPT = 5000


def _pool_sample(checked: CheckedCohort, decisions: Decisions) -> PoolSample:
    """The key order is a seeded shuffle, so its first patients are a random part."""
    kept = decisions[np.flatnonzero(checked.patients.drawn & np.isfinite(decisions.probability))[:_POOL_KEPT]]
    return PoolSample(
        score=kept.probability.tolist(),
        unfamiliarity=kept.unfamiliarity.tolist(),
        stopped=(kept.stopped_by != "").tolist(),
    )


@command(PlanOptions)
def plan(options: PlanOptions) -> Result:
    """Write `out/to-label.csv`, to be filled in, and `out/plan.json`, with which `adapt` certifies from it."""
    sources, naming = named_inputs(options.pool, options)
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    with output_folder(
        options.out, paths_among([*sources, predictor.path]), options.force, [PLAN_FILE, TO_LABEL]
    ) as output:
        refuse_to_lose_labels(output.folder / TO_LABEL)
        read = predictor.read(sources, options, notices, naming=naming)
        output.spare(read.files)
        refuse_chosen(read.cases.id, read.extra)
        read = predictor.to_search(read) if options.find else read
        require_boxes(read, predictor)
        if labelled := int((read.cases.label != "").sum()):
            notices.add(f"{labelled} cases of the pool have a label. The plan does not look at those, or copy them.")
        pool = score_cohort(predictor, read, {}, options.cache, notices)
        pool = pool.new_to_the_model(predictor.card.provenance.images, "trained", notices)
        pool = pool.new_to_the_model(predictor.card.adaptation_images, "adapted", notices)
        card, checked = pool.card, pool.cases
        settings = changed_policy(inherited_settings(pool.certificate), options.overrides)
        if settings.kind != "certified":
            raise InputError(
                f"A plan is for a certified policy. For policy.kind={settings.kind}, label a random sample."
            )
        gate, source = site_gate(pool, settings, notices), sources_of(checked.cohort)[0]
        site_evidence(source, known_to_be_new(pool), options.independent, notices)
        decisions = before_any_site_map(pool, gate)
        eligible = np.flatnonzero(checked.patients.independent & (decisions.stopped_by == ""))
        if options.labels > len(eligible):
            raise InputError(
                f"{option('labels', options.labels)}: only {len(eligible)} of the pool's patients pass the gates."
            )

        planner, patients = (
            Planner.of(decisions.probability[eligible], card.seed, card.certificate.site_map),
            int(checked.patients.independent.sum()),
        )
        design, passing = planner.choose(options.labels, settings).design, len(eligible) / patients
        places, strata = planner.draw(design, options.labels)
        drawn, scores = checked.take(eligible[places]), planner.score[places]
        made = Plan(
            model=predictor.id,
            source=source,
            patients=len(eligible),
            known_to_be_new=known_to_be_new(pool),
            settings=settings,
            gate=gate,
            strata=strata,
            cases=[
                PlannedCase(content=content_of(check), score=score)
                for check, score in zip(drawn.checks, scores, strict=True)
            ],
            pool=_pool_sample(checked, decisions),
            scope=site_scope(pool),
            independent=options.independent,
        ).as_stored()
        write_plan(made, output.staging / PLAN_FILE)
        listing = to_label(drawn, made, output.folder)
        write_csv(listing, output.staging / TO_LABEL)
        if carried := [name for name in listing if name in read.extra]:
            notices.add(
                f"{TO_LABEL} keeps the pool's columns {listed(carried)}. Delete any that whoever labels should not "
                "see, such as a reader's grade."
            )

        forecast = Forecast.of(planner.forecast(design, options.labels, settings), options.labels, settings, passing)
        files = (
            output.folder / TO_LABEL,
            flag("plan"),
            output.folder / PLAN_FILE,
            *([flag("cropped")] if options.cropped else []),
        )
        found = Planning(
            model=predictor.id,
            cohort=read.name,
            cases=len(read),
            patients=patients,
            passing=len(eligible),
            plan=made.name,
            strata=strata,
            labels_by_stratum=np.bincount(stratum_of(scores, strata.cuts), minlength=3).tolist()
            if strata
            else [options.labels],
            forecast=forecast,
            budgets=other_budgets(planner, forecast, settings, passing),
            targets=other_targets(planner, options.labels, settings, passing),
            left_out=checked.left_out,
            adapt_command=command_line("adapt", predictor.path, *files, flag("out"), sibling(output.folder, "adapted")),
        )
        return publish(output, "plan", found, planning_report(found, card), notices, None, False, card)
