"""The server's overhead, and 16 clients for a minute, all on loopback.

python benchmarks/serving.py MODEL
"""

import http.client
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from harness import DATA, check, finish, private_memory, served

import demur
from demur.data.case import View
from demur.model.loaded import predictor_of
from demur.options import CaseOptions
from demur.progress import Notices
from demur.workers import workers

CLIENTS, LOAD_SECONDS = 16, 60


def client(port: int, view: View) -> Callable[[], int]:
    """Sends one prepared request over one connection, so that the client takes little of the two cores."""
    request = httpx.Request(
        "POST", "/", data=view.box._asdict(), files={"image": (view.path.name, view.path.read_bytes())}
    )
    body, headers = request.read(), {"Content-Type": request.headers["Content-Type"]}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)

    def send() -> int:
        connection.request("POST", "/v1/predict", body, headers)
        response = connection.getresponse()
        response.read()
        return response.status

    return send


def median_seconds(work: Callable[[], object]) -> float:
    stamps = [time.perf_counter()]
    for _ in range(100):
        work()
        stamps.append(time.perf_counter())
    return float(np.median(np.diff(stamps)))


def under_load(server: psutil.Process, port: int, views: list[View], offline_rate: float) -> None:
    end = time.perf_counter() + LOAD_SECONDS

    def keep_sending(view: View) -> list[int]:
        send, statuses = client(port, view), []
        while time.perf_counter() < end:
            statuses.append(send())
        return statuses

    with ThreadPoolExecutor(CLIENTS) as pool:
        running = pool.map(keep_sending, views[:CLIENTS])
        time.sleep(LOAD_SECONDS / 4)
        early = private_memory(server)
        statuses = np.concatenate(list(running))
    check(f"{CLIENTS} clients, images/s", len(statuses) / LOAD_SECONDS)
    check("  as a share of predict's", len(statuses) / LOAD_SECONDS / offline_rate, at_least=0.7)
    check("  errors", np.sum(statuses != 200), at_most=0)
    check("  memory at the end / after 15 s", private_memory(server) / early, at_most=1.05)


def main(folder: Path) -> None:
    model = demur.load(folder)
    predictor, start = predictor_of(model), time.perf_counter()
    offline_rate = len(model.predict(DATA / "tn5000", split="val")) / (time.perf_counter() - start)
    views = [own[0] for own in predictor.read([DATA / "tn5000"], CaseOptions(split="val"), Notices()).views]
    own_time = workers().submit(median_seconds, lambda: list(predictor.score([views[:1]], on_workers=False))).result()
    with served(folder) as server:
        check("The model's own time for one image, ms", 1000 * own_time)
        check("  a request / that", median_seconds(client(server.port, views[0])) / own_time, at_most=1.5)
        under_load(server.process, server.port, views, offline_rate)
    finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
