"""What a fine-tuned member's job gives back, and exports beside threads that train."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_FINETUNE, trainer_for

from demur.data.recipe import Recipe
from demur.model.cache import Cache
from demur.model.runtime import PLAIN
from demur.model.specs import FinderSpec
from demur.training.finder import FinderHead, FinderTrainer
from demur.training.jobs import run_team
from demur.training.nets import weights
from demur.training.nets.network import TorchTrunk, torch_head
from demur.training.partitions import Partition, partition


@pytest.mark.slow
def test_a_fine_tuned_member_scores_each_row_in_its_own_precision_and_in_fp32(like_phantoms, tmp_path):
    settings = TINY_FINETUNE | {"members": 1, "finetune.epochs": 1, "precision": "bf16"}
    trainer, rows = trainer_for(like_phantoms, "fast", settings, tmp_path), np.array([7, 2, 30])
    (job,) = trainer.jobs(partition(trainer.cases, trainer.recipe, "all", np.arange(0)))
    run_team([job := replace(job, to_score=rows)])
    trunk = TorchTrunk.load(job.trunk.spec, job.trunk_file, PLAIN)
    head, logits = torch_head(job.head, job.head_file), job.scores_of(rows, "fp32")[0]
    for ours, crop in zip(logits, job.table.pixels(job.trunk.spec.crop)[rows], strict=True):
        assert ours == pytest.approx(head(trunk.extract([crop], 1)[0], np.float32([0]))[0][0], abs=1e-4)
    assert 0 < np.abs(job.scores_of(rows, "bf16")[0] - logits).max() < 0.2


def test_an_architecture_is_exported_once_and_never_while_another_thread_trains(tmp_path, monkeypatch):
    events, all_in = [], threading.Barrier(3)
    monkeypatch.setattr(weights, "_graphs", {})
    monkeypatch.setattr(weights, "_export", lambda _: events.append("export") or b"graph")

    def job(wants_a_graph):
        with weights.between_exports():
            all_in.wait()
            if wants_a_graph:
                events.append(weights.graph_of(FinderHead(FinderSpec(channels=2, grid=2, width=2)), Cache(tmp_path)))
            else:
                while len(weights._threads_waiting) < 2 and not events:
                    threading.Event().wait(0.01)
                events.append("trained")

    threads = [threading.Thread(target=job, args=[own], daemon=True) for own in (True, True, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert events == ["trained", "export", b"graph", b"graph"]


@pytest.mark.parametrize(("cases", "without_a_site", "finders"), [(100, False, 6), (2500, False, 4), (100, True, 3)])
def test_a_shared_finder_learns_from_no_fold_that_it_is_tested_on(monkeypatch, cases, without_a_site, finders):
    fold, empty_fold, none = np.arange(cases) % 5, np.arange(20) % 5, np.arange(0)
    parts = [Partition("", np.flatnonzero(fold != own), none, none, np.flatnonzero(fold == own)) for own in range(6)]
    frames = SimpleNamespace(cases=SimpleNamespace(cohort=SimpleNamespace(has_box=fold >= 0)), rows=list)
    monkeypatch.setattr(FinderTrainer, "empty_fold", empty_fold)
    monkeypatch.setattr(FinderTrainer, "_job", lambda _, name, *given: given)
    jobs = FinderTrainer(SimpleNamespace(recipe=Recipe()), None, frames, None)._jobs(parts, without_a_site)
    for number, (learned, empty, _) in enumerate(jobs):
        assert len(learned) >= 0.4 * cases and number not in {*fold[learned], *empty_fold[empty]}
        assert bool(len(empty)) != without_a_site
    assert len({learned.tobytes() for learned, *_ in jobs}) == finders and len(jobs[-1][0]) == cases
    assert len({steps for *_, steps in jobs}) == 1
