"""What each command finds: the content of its `metrics.json`."""

from demur.report.findings.breakdown import Breakdown
from demur.report.findings.characteristics import Characteristics
from demur.report.findings.description import Description
from demur.report.findings.sites import Sites


class Study(Breakdown, Description):
    """What every command that has labels says of its cohort."""

    sites: Sites | None
    characteristics: Characteristics
