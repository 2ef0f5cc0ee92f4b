"""Ultrasound instances, and the outside programs that the node is tested against, all on loopback."""

import ctypes
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from helpers import save_dicom
from PIL import Image
from pydicom import uid
from servers import Server, free_port, wait_until
from workbench import triage_all

from demur.apps.dicom_node.intake import Live
from demur.apps.dicom_node.outbox import Gatherer, Outbox

ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
_NO_DELAY = {"TCP_NODELAY": "1"}
"""Without it, dcmtk's programs and Orthanc wait some 40 ms for each instance."""
_PROGRAMS = ("dsrdump", "dciodvfy", "openssl")
needs_programs = pytest.mark.skipif(
    not (ORTHANC and all(map(shutil.which, _PROGRAMS))),
    reason="dcmtk, orthanc, dicom3tools or openssl is not installed",
)


def ultrasound(path, images, patient="P1", **elements):
    """A still, or a cine of several images."""
    frames = np.stack([np.asarray(Image.open(own).convert("L")) for own in images])
    header = {
        "SOPClassUID": uid.UltrasoundMultiFrameImageStorage if len(frames) > 1 else uid.UltrasoundImageStorage,
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Phantöm^Synthetic",
        "PatientID": patient,
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[patient]),
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=[patient, "series"]),
        "StudyDate": "20240105",
        "StudyTime": "101500",
        "StudyID": "1",
        "Modality": "US",
    }
    return save_dicom(path, frames if len(frames) > 1 else frames[0], **header | elements)


def answered(workspace):
    """What waits in the outbox once every study counts as quiet."""
    gatherer = Gatherer(workspace, 0, Live())
    while gatherer.step():
        pass
    triage_all(workspace)
    return Outbox(workspace).ready()


def with_exam_certificate(predictor):
    """The images' thresholds stand in for ones that exams have earned."""
    scope = predictor.certificate_for("exam", "found").scope
    own = predictor.certificate_for("image", "found").model_copy(update={"scope": scope})
    return replace(predictor, card=predictor.card.led_by(own))


def reopened(workspace, predictor):
    """The same workspace, served with another model."""
    workspace.close()
    workspace.__init__(predictor, workspace.folder)


class Node(Server):
    def __init__(self, model, folder, *options):
        self.dicom_port = free_port()
        super().__init__(model, "--workspace", folder, "--dicom-port", self.dicom_port, "--quiet-seconds", 3, *options)

    def call(self, program, *arguments):
        """dcmtk's own: pynetdicom installs programs of the same names."""
        command = [Path(shutil.which("dsrdump")).with_name(program), "127.0.0.1", self.dicom_port, *arguments]
        return subprocess.run(
            list(map(str, command)), capture_output=True, text=True, check=False, env=os.environ | _NO_DELAY
        )

    def reaches(self, seconds=240, **counts):
        return wait_until(lambda: (state := self.get("node")).items() >= counts.items() and state, seconds)

    def cases(self):
        self.client.post("reader", json={"blind": False})
        return [self.get(f"cases/{number}") for number in self.get("order")]


@contextmanager
def own_network():
    """Orthanc listens on every address, so this thread and its children get a network with only loopback."""
    libc, new_network, set_flags, up = ctypes.CDLL(None), 0x40000000, 0x8914, 1
    with Path("/proc/thread-self/ns/net").open() as usual:
        if libc.unshare(new_network):
            pytest.skip("a network namespace for Orthanc needs root")
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
            yield
        finally:
            assert libc.setns(usual.fileno(), new_network) == 0


class Orthanc:
    """Only inside `own_network`."""

    ADDRESS = "ORTHANC@127.0.0.1:4242"

    def __init__(self, folder, node_port):
        folder.mkdir()
        self._settings = folder / "orthanc.json"
        settings = {"StorageDirectory": str(folder), "IndexDirectory": str(folder), "SyncStorageArea": False}
        self._settings.write_text(
            json.dumps(settings | {"DicomModalities": {"demur": ["DEMUR", "127.0.0.1", node_port]}})
        )
        self.client = httpx.Client(base_url="http://127.0.0.1:8042", timeout=60, trust_env=False)
        self.start()

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.client.get("/system").is_success

    def start(self):
        self.process = subprocess.Popen(
            [ORTHANC, self._settings], stderr=subprocess.DEVNULL, env=os.environ | _NO_DELAY
        )
        wait_until(self._answers)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
