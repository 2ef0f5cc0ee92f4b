"""The DICOM node against dcmtk, Orthanc and dicom3tools."""

import re
import resource
import ssl
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from browsing import expect
from dicom_tools import Node, Orthanc, needs_programs, own_network, ultrasound
from pydicom import dcmread, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from servers import wait_until

pytestmark = [pytest.mark.slow, needs_programs]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    return done.returncode, done.stdout + done.stderr


def cut_short(file):
    """Its header asks for more pixels than it has."""
    dataset = dcmread(file)
    dataset.Rows *= 2
    dataset.save_as(file)
    return file


def test_stills_and_a_cine_in_each_syntax_get_the_answers_of_predict(finder_model, rows, tmp_path):
    conversions = {
        "-xe": ["dcmconv", "+te"],
        "-xi": ["dcmconv", "+ti"],
        "-xy": ["dcmcjpeg", "+eb"],
        "-xs": ["dcmcjpeg", "+e1"],
        "-xr": ["dcmcrle"],
        "-xt": ["dcmcjpls"],
    }
    files = []
    with Node(finder_model.path, tmp_path / "work") as node:
        assert node.call("echoscu").returncode == 0
        for at, (proposal, conversion) in enumerate(conversions.items()):
            for images in (rows.image[at : at + 1], rows.image[at : at + 3]):
                files.append(file := tmp_path / f"{len(files)}.dcm")
                assert (
                    run(
                        *conversion,
                        ultrasound(tmp_path / "plain", images, f"Secret{at}", StudyInstanceUID=f"1.{len(files)}"),
                        file,
                    )[0]
                    == 0
                )
                assert node.call("storescu", proposal, file, file).returncode == 0
        node.reaches(received=12, exams=12, patients=6, gathering=0, waiting=0, repeated=12, failed=0, unsent=0)
        cases = node.cases()
    for case, file in zip(cases, files, strict=True):
        expected, names = finder_model.predict(file, per="exam").iloc[0], ["unfamiliarity", "box_source"]
        assert [case["answer"][name] for name in names] == pytest.approx(expected[names].tolist())
        assert case["answer"]["probability"] in (None, pytest.approx(expected.probability))
        assert case["details"]["patient"] == dcmread(file).PatientID
    assert not re.search(r"Secret|Phant|\d+(\.\d+){5}", "".join(node.log))
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "work", *(tmp_path / "work").rglob("*")])


def test_orthanc_gets_valid_results_back_in_the_same_study(finder_model, rows, empty_frames, tmp_path):
    sources = [
        ultrasound(tmp_path / f"{at}.dcm", images)
        for at, images in enumerate([rows.image[:1], rows.image[1:4], [empty_frames / "empty-0.png"]])
    ]
    with (
        own_network(),
        Node(
            finder_model.path, tmp_path / "work", "--send-to", Orthanc.ADDRESS, "--dicom-allow", "ORTHANC@127.0.0.1"
        ) as node,
        Orthanc(tmp_path / "archive", node.dicom_port) as archive,
    ):
        (study,) = {
            archive.client.post("/instances", content=file.read_bytes()).json()["ParentStudy"] for file in sources
        }
        archive.client.post("/modalities/demur/store", json=[study]).raise_for_status()
        node.reaches(sent=2)
        archive.client.post("/modalities/demur/store", json=[study]).raise_for_status()
        node.reaches(received=3, repeated=3, unsent=0, set_aside={"one of demur's own results": 2})
        assert archive.client.get("/studies").json() == [study] and len(archive.client.get("/series").json()) == 3
        for at, instance in enumerate(archive.client.get("/instances").json()):
            (tmp_path / f"stored-{at}").write_bytes(archive.client.get(f"/instances/{instance}/file").content)
    results = {file: own for file in tmp_path.glob("stored-*") if (own := dcmread(file)).get("Manufacturer") == "demur"}
    assert Counter(own.Modality for own in results.values()) == {"SR": 1, "OT": 1}
    for file, result in results.items():
        verdict = run("dciodvfy", file)[1]
        assert "Error" not in verdict and re.search("ComprehensiveSR|SCImage", verdict), verdict
        assert result.PatientName == "Phantöm^Synthetic"
        if result.Modality == "SR":
            status, text = run("dsrdump", "+Pu", "+Pl", "+Pt", file)
            assert status == 0 and all(part in text for part in ("TID 1500", "POLYLINE", finder_model.id)), text


def test_100_instances_with_two_kills_and_the_archive_down(finder_model, rows, tmp_path):
    files = [ultrasound(tmp_path / f"{at}.dcm", [rows.image[at]], f"P{at // 4}") for at in range(100)]
    cut_short(files[7])
    acknowledged = set()

    def send(own):
        """As an archive does: again and again, but never what was acknowledged."""
        while own:
            taken = node.call("storescu", "-v", *own).stderr.count("Received Store Response (Success)")
            acknowledged.update(own[:taken])
            own = own[taken:]

    with (
        own_network(),
        Node(finder_model.path, tmp_path / "work", "--send-to", Orthanc.ADDRESS) as node,
        Orthanc(tmp_path / "archive", node.dicom_port) as archive,
    ):
        for part, disturb in ((files[:50], archive.stop), (files[50:], archive.start)):
            with ThreadPoolExecutor(4) as pool:
                before = node.get("node")["received"]
                sending = pool.map(send, [part[at::4] for at in range(4)])
                wait_until(lambda before=before: node.get("node")["received"] > before + 12)
                node.kill()
                node.start()
                disturb()
                list(sending)
        sent = node.reaches(received=100, waiting=0, failed=1, gathering=0, unsent=0)["sent"]
        stored = archive.client.get("/instances?expand").json()
        digests = {frame["digest"] for case in node.cases() for frame in case["frames"]}
    sources = {dcmread(tmp_path / "work" / "images" / f"{digest}.dcm").SOPInstanceUID for digest in digests}
    assert len(acknowledged) == 100 and sources == {dcmread(file).SOPInstanceUID for file in files}
    per_series = Counter(own["ParentSeries"] for own in stored)
    assert len(per_series) == 2 * 25 and len(stored) == sent


def test_strangers_other_objects_a_damaged_file_and_a_full_disk(finder_model, rows, tmp_path):
    good, known = ultrasound(tmp_path / "good.dcm", rows.image[:1]), ["-aet", "PACS"]
    damaged = cut_short(ultrasound(tmp_path / "bad.dcm", rows.image[:1], SOPInstanceUID=dcmread(good).SOPInstanceUID))
    scan = ultrasound(tmp_path / "ct.dcm", rows.image[:1], SOPClassUID=uid.CTImageStorage)
    with Node(
        finder_model.path, tmp_path / "work", "--dicom-allow", "PACS@127.0.0.1", "--dicom-allow", "FAR@192.0.2.1"
    ) as node:
        assert [node.call("echoscu", "-aet", title).returncode for title in ("PACS", "FAR", "OTHER")] == [0, 1, 1]
        assert node.call("storescu", *known, scan, damaged).returncode == 0
        node.reaches(received=1, failed=1, set_aside={"an image of another modality": 1})
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (0, -1))
        assert "OutOfResources" in node.call("storescu", "-v", *known, good).stderr
        assert "disk is full" in node.get("node")["troubles"][0]
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert node.call("storescu", *known, good).returncode == 0
        node.reaches(received=1, failed=0, waiting=0)


def certificates(folder, **hosts):
    for name, host in hosts.items():
        files = "-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"
        names = "-subj", f"/CN={name}", "-addext", f"subjectAltName={host}"
        assert run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files)[0] == 0


def test_results_go_to_the_archive_over_tls_and_the_page_counts_them(visit, finder_model, rows, tmp_path):
    certificates(tmp_path, ours="IP:127.0.0.1")
    key, certificate, stored = tmp_path / "ours.key", tmp_path / "ours.pem", []
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode, archive = ssl.CERT_REQUIRED, AE("ARCHIVE")
    archive.supported_contexts = AllStoragePresentationContexts
    keep = [(evt.EVT_C_STORE, lambda event: stored.append(event.dataset) or 0)]
    listening = archive.start_server(("127.0.0.1", 0), block=False, ssl_context=context, evt_handlers=keep)
    tls = "--dicom-cert", certificate, "--dicom-key", key, "--dicom-ca", certificate
    files = [ultrasound(tmp_path / f"{at}.dcm", [rows.image[at]], AccessionNumber="A77") for at in range(3)]
    with Node(
        finder_model.path, tmp_path / "work", *tls, "--send-to", f"ARCHIVE@127.0.0.1:{listening.server_address[1]}"
    ) as node:
        assert node.call("storescu", "+tls", key, certificate, "+cf", certificate, *files).returncode == 0
        page = visit(node, reader="Ada")
        expect(page.locator("#rows > div")).to_contain_text("P12024-01-05 · A77")
        expect(page.locator("#rows > div")).to_contain_text("3 images")
        page.get_by_role("link", name="Node").click()
        for tile in ("Patients1", "Exams1", "Received3", "Sent2"):
            expect(page.locator("#page-node")).to_contain_text(tile)
    archive.shutdown()
    assert sorted(own.Modality for own in stored) == ["OT", "SR"]


def test_tls_lets_in_only_a_signed_caller(finder_model, tmp_path):
    certificates(tmp_path, ours="IP:127.0.0.1", stranger="IP:127.0.0.1")
    key, certificate = tmp_path / "ours.key", tmp_path / "ours.pem"
    with Node(
        finder_model.path, tmp_path / "work", "--dicom-cert", certificate, "--dicom-key", key, "--dicom-ca", certificate
    ) as node:
        signed, stranger = (
            ["+tls", tmp_path / f"{name}.key", tmp_path / f"{name}.pem", "+cf", certificate]
            for name in ("ours", "stranger")
        )
        assert [node.call("echoscu", *how).returncode == 0 for how in ([], stranger, signed)] == [False, False, True]


NAMES = [
    ("", "张^三".encode("gbk")),
    ("GBK", "李^四".encode("gbk")),
    ("", "Müller^Zoë".encode("latin-1")),
    ("ISO_IR 100", "Müller^José".encode("latin-1")),
    (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎".encode("iso2022_jp")),
]


def test_names_in_any_character_set_come_back_into_the_same_patient_and_study(finder_model, rows, tmp_path):
    with (
        own_network(),
        Node(finder_model.path, tmp_path / "work", "--send-to", Orthanc.ADDRESS) as node,
        Orthanc(tmp_path / "archive", node.dicom_port) as archive,
    ):
        for at, (characters, name) in enumerate(NAMES):
            texts = {"PatientName": name, "PatientID": name.partition(b"^")[0] + b"%d" % at}
            file = ultrasound(tmp_path / "a.dcm", [rows.image[at]], str(at), SpecificCharacterSet=characters, **texts)
            assert name in file.read_bytes()
            archive.client.post("/instances", content=file.read_bytes()).raise_for_status()
        before = [sorted(archive.client.get(level).json()) for level in ("/patients", "/studies")]
        archive.client.post("/modalities/demur/store", json=before[1]).raise_for_status()
        node.reaches(sent=2 * len(NAMES))
        assert [sorted(archive.client.get(level).json()) for level in ("/patients", "/studies")] == before
        stored = [
            archive.client.get(f"/instances/{own}/file").content for own in archive.client.get("/instances").json()
        ]
    assert [sum(name in own for own in stored) for _, name in NAMES] == [3] * len(NAMES)


def test_a_certificate_for_another_host_is_named_and_a_warning_is_a_delivery(finder_model, rows, tmp_path):
    certificates(tmp_path, ours="DNS:localhost")
    key, certificate = tmp_path / "ours.key", tmp_path / "ours.pem"
    context, archive = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), AE("ARCHIVE")
    context.load_cert_chain(certificate, key)
    archive.supported_contexts, warn = AllStoragePresentationContexts, [(evt.EVT_C_STORE, lambda _: 0x0107)]
    port = archive.start_server(("127.0.0.1", 0), block=False, ssl_context=context, evt_handlers=warn).server_address[1]
    start = (
        finder_model.path,
        tmp_path / "work",
        "--dicom-cert",
        certificate,
        "--dicom-key",
        key,
        "--dicom-ca",
        certificate,
    )
    with Node(*start, "--send-to", f"ARCHIVE@127.0.0.1:{port}") as node:
        node.call(
            "storescu", "+tls", key, certificate, "+cf", certificate, ultrasound(tmp_path / "a.dcm", rows.image[:1])
        )
        assert "not valid for '127.0.0.1'" in wait_until(lambda: node.get("node")["troubles"])[0]
    with Node(*start, "--send-to", f"ARCHIVE@localhost:{port}") as node:
        node.reaches(30, sent=2, refused=0)
    archive.shutdown()
