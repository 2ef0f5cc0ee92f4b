"""Results within the values of a column."""

import numpy as np
import pandas as pd

from demur.findings.cases import Triaged
from demur.findings.performance import counts, headline, rates
from demur.schema.findings import Counts, Headline, Rates


class Subgroup(Headline, Counts):
    level: str
    triage: Rates


def subgroups(cases: Triaged, groups: pd.Categorical) -> list[Subgroup]:
    """The same case stands for each patient as in the whole cohort, so that the subgroups' counts add up to it."""
    rows = []
    for level in groups.remove_unused_categories().categories:
        part = cases[np.asarray(groups == level)]
        triage = rates(part.units.label, part.units.tier, interval=True)
        rows.append(Subgroup(**counts(part).fields(), **headline(part).fields(), level=level, triage=triage))
    return rows
