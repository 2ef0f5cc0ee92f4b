"""The columns of a cohort that `--keep` copies into the predictions."""

from collections.abc import Sequence

import pandas as pd

from demur.data.checked import CheckedCohort
from demur.io.tables.table import key
from demur.report.findings.breakdown import column


def kept_columns(extra: pd.DataFrame, keep: Sequence[str]) -> list[str]:
    """The headers that `keep` names, or all of them for `all`."""
    if "all" in keep and "all" not in extra:
        return list(extra)
    for name in keep:
        column(extra, name, "--keep")
    return [header for header in extra if key(header) in map(key, keep)]


def with_columns(table: pd.DataFrame, extra: pd.DataFrame) -> pd.DataFrame:
    """The cohort's columns go last. One that has the name of one of ours gets `cohort_` in front."""
    taken = {*map(key, table), "fold"}
    named = extra.rename(
        columns=lambda name: (
            f"cohort_{name}" if key(name) in taken or key(name).startswith(("member", "probability")) else name
        )
    )
    return pd.concat([table, named.set_axis(table.index)], axis=1)


def with_cohort_columns(table: pd.DataFrame, checked: CheckedCohort, kept: Sequence[str]) -> pd.DataFrame:
    """`table` is in the order of the input. It gains the site, where there are sites."""
    cohort = checked.cohort.take(checked.input_order)
    if not cohort.sites:
        return with_columns(table, cohort.extra[list(kept)])
    other = [name for name in kept if not (key(name) == "site" and cohort.extra[name].equals(cohort.cases.site))]
    return with_columns(table.assign(site=cohort.cases.site.to_numpy()), cohort.extra[other])
