"""Leave each site out in turn."""

from dataclasses import dataclass

from demur.cohorts.checked import CheckedCohort
from demur.errors import InputError
from demur.progress import Notices
from demur.schema.recipe import Recipe
from demur.training.partitions import Partition, partitions_without


@dataclass(frozen=True)
class SitePlan:
    """The study without each site, and why there is none for the others."""

    studies: dict[str, list[Partition]]
    untested: dict[str, str]


def plan_sites(cases: CheckedCohort, recipe: Recipe, notices: Notices) -> SitePlan:
    plan, sites = SitePlan({}, {}), cases.cohort.sites
    if len(sites) == 1:
        notices.add(f"Every case that trains is from one site, {sites[0]}, so none can be left out.")
    if len(sites) < 2:
        return plan
    if leaks := cases.at_two_sites:
        notices.add(
            f"{leaks} cases share an image or a patient with another site. That is a leak, so they do not train the "
            "model that scores that site. demur audit --against lists them, and finds near copies too."
        )
    for site in sites:
        try:
            plan.studies[site] = partitions_without(cases, recipe, site)
        except InputError as error:
            plan.untested[site] = str(error)
    return plan
