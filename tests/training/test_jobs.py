"""What a fine-tuned member's job gives back, and exports beside threads that train."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY_FINETUNE, trainer_for

from demur.model.cache import Cache
from demur.model.runtime import PLAIN
from demur.model.specs import FinderSpec
from demur.training.finder import FinderHead
from demur.training.nets import weights
from demur.training.nets.network import TorchTrunk, torch_head
from demur.training.partitions import partition


@pytest.mark.slow
def test_a_fine_tuned_member_scores_each_row_in_its_own_precision_and_in_fp32(like_phantoms, tmp_path):
    settings = TINY_FINETUNE | {"members": 1, "finetune.epochs": 1, "precision": "bf16"}
    trainer, rows = trainer_for(like_phantoms, "fast", settings, tmp_path), np.array([7, 2, 30])
    (job,) = trainer.jobs(partition(trainer.cases, trainer.recipe, "all", np.arange(0)))
    (job := replace(job, to_score=rows)).run()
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
