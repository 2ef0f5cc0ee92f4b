"""`demur monitor`: has the input drifted? It needs no labels."""

from demur.arguments import command
from demur.errors import InputError
from demur.model.table import table_in_input_order
from demur.options import MonitorOptions
from demur.studies.monitor.report import Monitoring, drift_findings, monitoring_report
from demur.studies.output import Result
from demur.studies.scored import model_and_cohort, score_cohort


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> Result:
    """Compare a batch with the model's reference. The result's `alarm` says whether it has moved."""
    with model_and_cohort("monitor", options, options.cohort) as (run, predictor, read):
        read, notices = predictor.to_search(read) if options.find else read, run.notices
        scored = score_cohort(predictor, read, predictor.known_outcomes(read, notices), options.cache, notices)
        card, checked = scored.card, scored.cases
        if not card.certificate.in_force:
            raise InputError(
                f"The model has no certificate for {card.certificate.scope}, and so no reference to compare them "
                "with. demur adapt sets both from labelled cases."
            )
        if seen := checked.seen_in(card.provenance.images).sum():
            notices.add(
                f"{seen} cases were in the training set. They look more familiar than new ones, which can "
                "raise an alarm."
            )
        notices.add(*scored.predictor.scope_notices(scored.scores))
        batch = scored.decisions[checked.patients.drawn].batch
        images = [len(case.parts) for case, drawn in zip(scored.scores, checked.patients.drawn, strict=True) if drawn]
        found = Monitoring(
            **drift_findings(batch, card.certificate.reference, images).fields(),
            cases=len(read),
            cohort=read.name,
            model=predictor.id,
            policy=card.certificate.policy,
            left_out=checked.left_out,
        )
        table = table_in_input_order(checked, scored.decisions, card)
        scored.write_images(run)
        return run.publish(found, monitoring_report(found, batch, card), table, card)
