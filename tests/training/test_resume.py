"""A killed run, a full disk and a lost worker all end in the unbroken run's predictions."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest
from helpers import TINY, TINY_FINETUNE, flags, run, without_figures

import demur
from demur.io.phantoms import write_phantoms
from demur.model.runtime import Runtime
from demur.training import members
from demur.training.jobs import run_team
from demur.training.nets import finetune
from demur.workers import thread_count, use_threads

pytestmark = pytest.mark.slow

SETTINGS = TINY_FINETUNE | {"finetune.epochs": 4}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("few"), 150)


@pytest.fixture(scope="module")
def unbroken(cohort, like_phantoms, tmp_path_factory):
    with without_figures():
        result = demur.train(cohort, tmp_path_factory.mktemp("unbroken"), overrides=SETTINGS)
    saved, answers = (
        (result.out / "predictions.csv").read_text(),
        demur.load(result.out / "model").predict(like_phantoms),
    )

    def assert_same(folder):
        assert (folder / "predictions.csv").read_text() == saved
        pd.testing.assert_frame_equal(demur.load(folder / "model").predict(like_phantoms), answers, check_exact=True)

    return assert_same


def command(cohort, folder, settings=SETTINGS):
    return ["train", str(cohort), *flags(settings), "--out", str(folder / "run"), "--cache", str(folder / "cache")]


def test_a_run_killed_mid_epoch_carries_on(cohort, unbroken, tmp_path, capsys):
    with subprocess.Popen(
        [sys.executable, "-m", "demur", *command(cohort, tmp_path)], stderr=subprocess.PIPE, text=True
    ) as child:
        assert any("member 2, epoch 2" in line for line in child.stderr)
        time.sleep(0.05)
        child.kill()
    assert not (tmp_path / "run/metrics.json").exists()
    assert run(*command(cohort, tmp_path)) == 0
    said = capsys.readouterr().err
    assert "Reusing 1 of 2 trained members, and resuming 1 more" in said and "Fold 1, member 2, epoch 2" not in said
    unbroken(tmp_path / "run")


def test_a_full_disk_is_a_message_and_a_changed_recipe_is_noticed(cohort, unbroken, tmp_path, monkeypatch, capsys):
    save, saves = finetune.serialise, iter(range(100))

    def save_until_full(tensors):
        if next(saves) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return save(tensors)

    with monkeypatch.context() as patch:
        patch.setattr(finetune, "serialise", save_until_full)
        assert run(*command(cohort, tmp_path, SETTINGS | {"finetune.learning_rate": 0.1})) == 2
    assert "run the same command again" in capsys.readouterr().err
    assert run(*command(cohort, tmp_path)) == 0
    assert "has changed since the unfinished run" in capsys.readouterr().err
    unbroken(tmp_path / "run")


def test_a_cluster_that_loses_a_worker_gives_the_serial_predictions(cohort, unbroken, tmp_path):
    distributed, psutil = pytest.importorskip("distributed"), pytest.importorskip("psutil")
    from demur.training.members import local_cluster

    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        workers, killed = list(client.run(os.getpid).values()), []
        sockets = [socket for pid in (os.getpid(), *workers) for socket in psutil.Process(pid).net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}

        def kill_one_mid_job():
            for _ in range(3000):
                if len(list(tmp_path.glob("cache/members/*/checkpoint"))) == 2:
                    os.kill(workers[0], signal.SIGKILL)
                    return killed.append(True)
                time.sleep(0.02)

        (killer := threading.Thread(target=kill_one_mid_job)).start()
        assert run(*command(cohort, tmp_path), "--cluster", cluster.scheduler_address) == 0
        killer.join()
    assert killed
    unbroken(tmp_path / "run")


def test_cluster_local_trains_heads_as_one_process_does(phantoms, trained, tmp_path):
    pytest.importorskip("distributed")
    result = demur.train(
        phantoms, tmp_path / "run", recipe="thyroid", overrides=TINY, cache=tmp_path / "cache", cluster="local"
    )
    pd.testing.assert_frame_equal(result.predictions, trained.predictions, check_exact=True)


def test_a_login_node_imposes_neither_its_devices_nor_its_threads(phantoms, tmp_path, monkeypatch):
    """The cluster is a stand-in that runs each job here, as a worker with a GPU and three threads would."""
    asked, choose = [], Runtime.choose

    def on_a_worker(jobs, address):
        own = thread_count()
        with monkeypatch.context() as worker:
            worker.setattr(Runtime, "choose", lambda device, _: asked.append((device, thread_count())) or choose("cpu"))
            use_threads(3)
            try:
                yield from (run_team(team) or asked.append(("after", thread_count())) for team in jobs)
            finally:
                use_threads(own)

    monkeypatch.setattr(members, "run_on_cluster", on_a_worker)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    settings = TINY | {"device": "cuda", "members": 1}
    demur.train(phantoms, tmp_path / "run", overrides=settings, cluster="tcp://127.0.0.1:1", cache=tmp_path / "cache")
    assert set(asked) == {("cuda", 3), ("after", 3)}
