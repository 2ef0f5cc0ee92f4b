"""`serve`'s options for the DICOM node, checked before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path

from demur.apps.dicom_node.settings import Archive, Caller, NodeSettings, Tls, checked_title
from demur.apps.server.guard import is_loopback
from demur.errors import InputError
from demur.files import PathLike
from demur.progress import say
from demur.studies.options import Names, names


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


@dataclass(frozen=True)
class NodeOptions:
    dicom_port: int | None = None
    dicom_host: str = "127.0.0.1"
    dicom_title: str = "DEMUR"
    dicom_allow: Names = None
    send_to: str | None = None
    dicom_cert: PathLike | None = None
    dicom_key: PathLike | None = None
    dicom_ca: PathLike | None = None

    def _callers(self) -> Sequence[Caller]:
        callers = [Caller.parse(own) for given in names(self.dicom_allow) for own in given.split(",")]
        if is_loopback(self.dicom_host):
            return callers
        if not callers:
            raise InputError(
                f"Listening on {self.dicom_host} lets other machines in. Name each with --dicom-allow TITLE@ADDRESS."
            )
        if not all(caller.networks for caller in callers):
            say("Note: A caller with no address is let in by its title alone, and anyone can claim a title.")
        return callers

    def _tls(self) -> Tls | None:
        if self.dicom_cert is not None:
            return Tls.load(Path(self.dicom_cert), _path(self.dicom_key), _path(self.dicom_ca))
        if self.dicom_key or self.dicom_ca:
            raise InputError("--dicom-key and --dicom-ca need --dicom-cert.")
        return None

    def settings(self, has_workspace: bool) -> NodeSettings | None:
        if self.dicom_port is None:
            if stray := [own.name for own in fields(self) if (getattr(self, own.name) or None) != own.default]:
                raise InputError(f"--{stray[0].replace('_', '-')} is for the DICOM node, which --dicom-port starts.")
            return None
        if not has_workspace:
            raise InputError("The DICOM node stores what it receives, so it needs --workspace FOLDER.")
        if not (find_spec("pynetdicom") and find_spec("highdicom")):
            raise InputError("The DICOM node needs the extra pacs: pip install 'demur[pacs]'.")
        title, archive = checked_title(self.dicom_title, "--dicom-title"), self.send_to
        sends_to = None if archive is None else Archive.parse(archive)
        return NodeSettings(self.dicom_host, self.dicom_port, title, self._callers(), sends_to, self._tls())
