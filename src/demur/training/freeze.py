"""Turn a partition's members and statistics into a model folder."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from demur.findings.monitoring import reference_of
from demur.inference.folder import head_file, probe_logits, trunk_file, write_folder
from demur.nets.network import Network
from demur.schema.crop import Crop
from demur.schema.model import Gate, Inputs, Member, ModelCard, Probe, Provenance, Reference, TrunkSpec
from demur.stats.arrays import one_per_patient
from demur.training.crossval import Fitted
from demur.training.members import Trainer
from demur.version import __version__


def today() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _trunks(fitted: Fitted) -> dict[tuple[Path, Crop], TrunkSpec]:
    """Heads on one frozen trunk share it; each fine-tuned member brings its own."""
    return {(job.trunk_file, job.trunk.spec.crop): job.trunk.spec for job in fitted.jobs}


def network_of(fitted: Fitted) -> Network:
    trunks, members = _trunks(fitted), []
    for job, scaling in zip(fitted.jobs, fitted.decider.scalings, strict=True):
        assert job.head is not None
        index = list(trunks).index((job.trunk_file, job.trunk.spec.crop))
        views: Any = ["plain", "mirror"] if job.frozen and job.recipe.heads.mirror else ["plain"]
        members.append(Member(trunk=index, head=job.head, views=views, seed=job.seed, calibration=scaling))
    return Network(list(trunks.values()), [file for file, _ in trunks], members, [job.head_file for job in fitted.jobs])


def _reference(trainer: Trainer, final: Fitted, folds: list[Fitted]) -> Reference:
    """Logits are of cases held out of training. Distances are the deployed gate's, of cases held out of it."""
    material, seed, held_out = trainer.material, trainer.recipe.seed, final.gate.held_out
    logits = trainer.logits(final.part, final.jobs)
    if trainer.recipe.protocol == "cross-fit":
        for fold in folds:
            logits[fold.part.test] = fold.logits
    rows = final.decider.answers(logits[held_out], final.gate.distances)[
        one_per_patient(material.group[held_out], seed)
    ]
    # Probabilities do not depend on the gate, so every out-of-fold case can sharpen theirs.
    every = final.basis.units(seed).probability if trainer.recipe.protocol == "cross-fit" else None
    return reference_of(rows, float(material.label.mean()), every)


def freeze(trainer: Trainer, final: Fitted, folds: list[Fitted], findings: dict[str, Any], folder: Path) -> ModelCard:
    material, recipe, network = trainer.material, trainer.recipe, network_of(final)
    card = ModelCard(
        classes=material.classes,
        positive=material.positive,
        wording=recipe.wording,
        inputs=Inputs(trained_on_boxes=material.cohort.boxed > 0, mask_cases=recipe.mask_cases, slides=recipe.slides),
        explain=recipe.explain,
        trunks=[trunk.spec for trunk in network.trunks],
        members=list(network.members),
        gate=Gate(
            enabled=recipe.policy.familiarity_gate, cutoff=final.gate.cutoff, development_cutoff=final.gate.cutoff
        ),
        policy=final.decider.policy,
        policy_settings=recipe.policy,
        seed=recipe.seed,
        reference=_reference(trainer, final, folds),
        probe=Probe(logits=probe_logits(network).tolist()),
        provenance=Provenance(
            created=today(),
            versions={"demur": __version__} | {name: version(name) for name in ("torch", "timm", "pillow", "numpy")},
            recipe=recipe.model_dump(mode="json")
            | {"weights": Path(recipe.weights).name, "more_crops": [crop.model_dump() for crop in recipe.crops[1:]]},
            cases=len(material),
            patients=len(np.unique(material.group)),
            class_counts={name: int(np.sum(material.kind == kind)) for kind, name in enumerate(material.classes)},
            findings=findings,
        ),
        training_images=sorted({digest for digests in material.prepared.digests for digest in digests}),
    )
    weights = {trunk_file(index): file for index, (file, _) in enumerate(_trunks(final))}
    weights |= {head_file(index): job.head_file for index, job in enumerate(final.jobs)}
    write_folder(folder, card, weights, final.gate.familiarity)
    return card
