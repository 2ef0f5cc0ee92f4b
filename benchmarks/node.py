"""The DICOM node, fed by dcmtk's storescu over four associations, against `predict` on the same files.

python benchmarks/node.py FINDER_MODEL

The instances are TN5000 images under synthetic headers. The node is silent, as it is by default.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
from harness import DATA, check, demur, finish, private_memory, served
from PIL import Image
from pydicom import Dataset, uid

INSTANCES, ASSOCIATIONS = 600, 4


def instance(image: Path, folder: Path) -> Path:
    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.PatientID = (
        uid.UltrasoundImageStorage,
        "US",
        f"synthetic-{image.stem}",
    )
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.set_pixel_data(np.asarray(Image.open(image).convert("L")), "MONOCHROME2", 8)
    dataset.save_as(file := folder / f"{image.stem}.dcm", enforce_file_format=True)
    return file


def main(model: Path, scratch: Path) -> None:
    (frames := scratch / "frames").mkdir()
    files = [instance(image, frames) for image in sorted((DATA / "tn5000").rglob("*.jpg"))[:INSTANCES]]
    offline = demur("predict", model, frames, "--out", scratch / "all.csv").seconds
    storescu = Path(shutil.which("dsrdump")).with_name("storescu")  # pynetdicom has a program of that name too.
    with served(model, "--workspace", scratch / "work", "--dicom-port", 0, "--quiet-seconds", 1) as server:
        token = {"Authorization": f"Bearer {server.address.partition('token=')[2]}"}
        client, memory, start, done = httpx.Client(headers=token, trust_env=False), [], time.perf_counter(), 0
        command, environment = [storescu, "127.0.0.1", str(server.dicom_port)], os.environ | {"TCP_NODELAY": "1"}
        senders = [
            subprocess.Popen([*command, *files[at::ASSOCIATIONS]], env=environment) for at in range(ASSOCIATIONS)
        ]
        while done < INSTANCES and not any(sender.poll() for sender in senders):
            time.sleep(0.5)
            state = client.get(f"http://127.0.0.1:{server.port}/page/node", timeout=60).json()
            done = state["exams"] - state["gathering"] - state["waiting"]
            memory.append(private_memory(server.process))
        seconds = time.perf_counter() - start
    check("Received and triaged, images/s", done / seconds)
    check("  as a share of predict's", done / seconds / (INSTANCES / offline), at_least=0.7)
    _, second, _, last = map(max, np.array_split(memory, 4))
    check("  peak memory in the last quarter / in the second", last / second, at_most=1.05)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
