"""demur inside someone else's process: forks, global state, and devices that can't be trusted."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from helpers import TINY_FINETUNE

from demur import workers
from demur.errors import InputError
from demur.model.runtime import Runtime
from demur.training.nets import devices
from demur.training.nets.devices import gpu_count
from demur.training.nets.finetune import seeded
from demur.workers import parallel_map

FORKING = """
import multiprocessing, sys
import numpy as np, torch, demur

folder, cohort, out = sys.argv[1:]
torch.set_num_threads(2)

def in_child(work):
    fork = multiprocessing.get_context("fork")
    answers = fork.Queue()
    fork.Process(target=lambda: answers.put(work().probability.to_numpy()), daemon=True).start()
    return answers.get(timeout=60)

def from_both():
    return [in_child(lambda: model.predict(cohort)), in_child(lambda: demur.load(folder).predict(cohort))]

model = demur.load(folder)
found = from_both()
expected = model.predict(cohort).probability.to_numpy()
found += from_both()
demur.train(cohort, out, overrides=SETTINGS)
found += from_both()
assert all(np.array_equal(probabilities, expected) for probabilities in found)
assert torch.get_num_threads() == 2
"""
HOSTING = """
import ctypes, logging, os, random, sys, threading, warnings
import numpy as np, onnx, onnxscript, scipy.stats, torch, torch._dynamo, demur
import demur.studies.export, demur.studies.develop.train

cohort, out = sys.argv[1:]
torch.set_num_threads(2)
allocator_calls = []
sys.addaudithook(lambda event, values: event == "ctypes.dlsym" and allocator_calls.append(values[1]))

def state():
    in_new_thread = []
    thread = threading.Thread(target=lambda: in_new_thread.append(torch.get_num_threads()))
    thread.start(), thread.join()
    return {
        "threads": (torch.get_num_threads(), in_new_thread),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "loggers": [logging.getLogger(name).level for name in ("", "torch.onnx", "onnxscript", "onnx_ir")],
        "warnings": list(warnings.filters),
        "switches": (torch.is_grad_enabled(), torch.backends.cudnn.deterministic, torch.get_default_dtype()),
        "mallopt": "mallopt" in allocator_calls,
    }

before = state()
model = demur.load(demur.train(cohort, out, overrides=SETTINGS).out / "model")
model.predict(cohort)
demur.export(model, out + ".onnx")
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
"""
QUICK = {"members": 1, "finetune.epochs": 2}


def run_script(script, settings, *arguments):
    command = [sys.executable, "-c", f"SETTINGS = {settings!r}\n{script}", *map(str, arguments)]
    environment = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True) as host:
        try:
            errors = host.communicate(timeout=300)[1]
        except subprocess.TimeoutExpired:
            os.killpg(host.pid, signal.SIGKILL)
            raise
    assert host.returncode == 0, errors


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_forked_child_predicts_whatever_its_parent_has_done(trained, like_phantoms, tmp_path):
    run_script(FORKING, TINY_FINETUNE | QUICK, trained.out / "model", like_phantoms, tmp_path / "run")


@pytest.mark.slow
def test_training_predicting_and_exporting_leave_the_process_as_it_was(like_phantoms, tmp_path):
    run_script(HOSTING, TINY_FINETUNE | QUICK, like_phantoms, tmp_path / "run")


def test_the_allocator_is_set_without_importing_torch():
    script = "import sys, demur.workers as workers\nworkers.keep_freed_memory()"
    run_script(f"{script}\nassert 'torch' not in sys.modules", {})


def test_a_cpu_is_chosen_without_torch():
    script = """
import sys
from demur.model.runtime import INT8, PLAIN, Runtime
assert Runtime.choose("cpu") == PLAIN and Runtime.choose("auto", "int8") == INT8 and "torch" not in sys.modules
sys.modules["torch"] = None
assert Runtime.choose() == PLAIN
"""
    run_script(script, {})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bf16_trains_unasked_but_scores_only_by_name(monkeypatch, device):
    monkeypatch.setattr(devices, "usable_device", lambda name: name)
    monkeypatch.setattr(devices, "_has_bf16", lambda _: True)
    asked = ("auto", "fp32", "bf16")
    assert [Runtime.choose(device, own).precision for own in asked] == ["fp32", "fp32", "bf16"]
    assert [devices.training_runtime(device, own).precision for own in asked] == ["bf16", "fp32", "bf16"]


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(InputError, match="only on a CPU"):
        Runtime.choose("cuda", "int8")


def test_scoring_on_cuda_turns_tf32_off_and_then_back():
    def positions():
        return [getattr(owner, name) for owner, name, _ in devices._tf32_switches()]

    before = positions()
    with devices.scoring(Runtime("cuda", "fp32")):
        assert set(positions()) <= {"ieee", False}
    assert positions() == before and torch.backends.cudnn.allow_tf32


def raise_old_driver(*_):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nPlease update it.")


@pytest.fixture(params=["start fails", "not available"])
def old_driver(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", raise_old_driver)
    capability = raise_old_driver if request.param == "start fails" else lambda _: (8, 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    devices._say_once.cache_clear()


def test_a_gpu_with_an_old_driver_gives_way_to_the_cpu_with_one_notice(old_driver, capsys):
    assert Runtime.choose() == Runtime.choose() == Runtime.choose("cpu")
    said = capsys.readouterr().err
    assert said.count("Running on the CPU") == 1 and "too old" in said
    assert gpu_count() == 0
    with seeded(0, 0, Runtime.choose()):
        first = torch.rand(1)
    with seeded(0, 0, Runtime.choose()):
        assert torch.rand(1) == first


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_asking_for_a_gpu_with_an_old_driver_names_the_cause(old_driver, device):
    with pytest.raises(InputError, match=r"driver.* too old"):
        Runtime.choose(device)


def test_mps_is_used_only_when_asked_for_and_then_by_one_thread(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(workers, "mps_in_use", threading.Event())
    monkeypatch.setattr(devices, "mps_in_use", workers.mps_in_use)
    monkeypatch.setattr(workers, "_pools", {})
    monkeypatch.setattr(workers, "thread_count", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def threads_used():
        def linger(_):
            time.sleep(0.02)
            return threading.get_ident()

        return len(set(parallel_map(linger, range(9))))

    assert Runtime.choose().device == "cpu" and threads_used() > 1
    assert Runtime.choose("mps") == Runtime("mps", "fp32") and threads_used() == 1
