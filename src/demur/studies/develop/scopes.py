"""What `train` finds for each scope: its out-of-fold figures, its certificate, and its results at left-out sites."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from demur.data.recipe import Recipe
from demur.model.card import Certificate
from demur.report.findings.performance import Triaged, headline, performance
from demur.report.findings.sites import Sites, across_sites, site_result
from demur.report.findings.study import label_sources
from demur.report.findings.targets import Trial, thresholds
from demur.training.crossval import CrossValidation, OutOfFold
from demur.training.freeze import certificate_of


class Validated(NamedTuple):
    study: CrossValidation
    tested: OutOfFold
    cases: Triaged
    certificate: Certificate

    @classmethod
    def of(cls, study: CrossValidation, recipe: Recipe) -> "Validated":
        tested = OutOfFold.of(study.cases, study.folds)
        cases, sources = Triaged.of(tested.cases, tested.decisions), label_sources(study.cases.cohort.extra)
        return cls(study, tested, cases, certificate_of(study, recipe, performance(cases), sources))

    @property
    def trials(self) -> list[Trial]:
        """Each fold's cases, with those that set its thresholds."""
        numbered = enumerate(self.study.folds, 1)
        return [Trial(fold.basis, self.cases[self.tested.fold == number].for_policy()) for number, fold in numbered]

    def findings(self, recipe: Recipe) -> dict[str, Any]:
        """The fields of its performance and of its thresholds."""
        final = Trial(self.study.final.basis, self.study.final.basis)
        targets = thresholds(self.certificate.policy, final, self.trials, recipe.policy)
        return self.certificate.performance.fields() | targets.fields()


def left_out_sites(
    without: Sequence[CrossValidation], untested: Mapping[str, str], recipe: Recipe
) -> tuple[Sites | None, OutOfFold | None]:
    """Each site's results from the study that left it out, and each case as that study scored it."""
    finals = [study.final for study in without if len(study.final.part.test)]
    if not finals:
        return across_sites([], True, untested) if untested else None, None
    tested = OutOfFold.of(without[0].cases, finals)
    cases, site = Triaged.of(tested.cases, tested.decisions), tested.cases.cohort.cases.site.to_numpy()
    policies = {name: finals[fold - 1].decider.policy for name, fold in zip(site, tested.fold, strict=True)}
    ceiling = recipe.policy.rule_out.ceiling
    results = [site_result(name, cases[site == name], policy, ceiling) for name, policy in policies.items()]
    return across_sites(results, True, untested, headline(cases).metrics.auroc), tested
