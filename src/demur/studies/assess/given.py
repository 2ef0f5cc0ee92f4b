"""Anyone's scores as cases to analyse. For `assess` and `TriagePolicy`."""

import numpy as np

from demur.data.policy import GATE_REASONS, Evidence
from demur.data.problems import drawn_by_a_plan
from demur.io.tables.scores import ScoreTable
from demur.report.findings.cases import Triaged
from demur.stats.arrays import logit
from demur.stats.uncertainty import Ensemble


def as_given(scores: ScoreTable, positive: list[str]) -> Triaged:
    """No tier is open yet. Cases that the table's `reason` column shows a gate to have stopped stay stopped."""
    cases, unknown = scores.cases, np.full(len(scores.cases), np.nan)
    spread = None if scores.members is None else Ensemble.of(scores.members)
    stopped_by = cases.reason.where(cases.reason.isin(GATE_REASONS), "").to_numpy(dtype=object)
    return Triaged(
        label=cases.label.isin(positive).to_numpy(),
        patient=scores.patients.group,
        attributed=~scores.patients.unattributed,
        independent=scores.patients.independent,
        probability=scores.probability,
        log_odds=logit(scores.probability) if scores.log_odds is None else scores.log_odds,
        ranking=scores.probability if scores.log_odds is None else scores.log_odds,
        mutual_information=spread.mutual_information if spread else unknown,
        variance=spread.variance if spread else unknown,
        stopped_by=stopped_by,
        tier=np.full(len(cases), "review", dtype=object),
        reason=stopped_by,
    )


def evidence_of(scores: ScoreTable, independent: bool) -> Evidence:
    """`independent` is the user's word that these cases played no part in making the model."""
    if scores.has_folds:
        return "cross-validated"
    is_fair = scores.patients.fairly_drawn and not drawn_by_a_plan(scores.cases.id, scores.extra)
    return "exact" if independent and is_fair else "unverified"
