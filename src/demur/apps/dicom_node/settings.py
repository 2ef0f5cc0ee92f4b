"""Where the node listens, whom it lets in and where it sends, from the options as users type them."""

import ipaddress
import re
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.util import find_spec

from demur.addresses import is_loopback, refuse_clear_text
from demur.arguments import names
from demur.errors import InputError, option
from demur.files import PathLike
from demur.options import DicomOptions, ServeOptions

QUIET_SECONDS = 600.0
"""Longer than a pause within an exam, for scanners that send each image as it is taken."""

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_TITLE = re.compile(r"[ -\[\]-~]{1,16}")
_ARCHIVE = re.compile(r"(?P<title>.+)@\[?(?P<host>[^@\[\]\s]+?)\]?:(?P<port>[0-9]{1,5})")


def checked_title(text: str, keyword: str) -> str:
    if not _TITLE.fullmatch(text.strip()):
        raise InputError(
            f"{option(keyword)}: a DICOM title has 1 to 16 ASCII characters and no backslash, unlike {text!r}."
        )
    return text.strip()


def _networks(host: str) -> tuple[Network, ...]:
    allow = option("dicom_allow")
    try:
        return (ipaddress.ip_network(host.strip("[]"), strict=False),)
    except ValueError:
        if not re.fullmatch(r"[\w.-]*[A-Za-z][\w.-]*", host):
            raise InputError(f"{allow}: {host!r} is no address, network or host name. Give no port.") from None
    try:
        return tuple(ipaddress.ip_network(found[4][0]) for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        raise InputError(f"{allow}: the host {host!r} is not known here. Give its IP address.") from None


@dataclass(frozen=True)
class Caller:
    """With no `networks`, it may call from anywhere."""

    title: str
    networks: tuple[Network, ...]

    @classmethod
    def parse(cls, text: str) -> "Caller":
        title, at, host = text.rpartition("@") if "@" in text else (text, "", "")
        if not at and re.fullmatch(r"[0-9.]+\.[0-9/]+", text.strip()):
            raise InputError(f"{option('dicom_allow')} takes TITLE@ADDRESS, such as PACS@{text.strip()}.")
        return cls(checked_title(title, "dicom_allow"), _networks(host.strip()) if at else ())

    def is_at(self, address: str) -> bool:
        return not self.networks or any(ipaddress.ip_address(address) in network for network in self.networks)


@dataclass(frozen=True)
class Archive:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Archive":
        if not (found := _ARCHIVE.fullmatch(text.strip())) or not 0 < int(found["port"]) < 2**16:
            raise InputError(
                f"{option('send_to')} takes TITLE@HOST:PORT, such as ORTHANC@127.0.0.1:4242, not {text!r}."
            )
        return cls(checked_title(found["title"], "send_to"), found["host"], int(found["port"]))


@dataclass(frozen=True)
class Tls:
    listening: ssl.SSLContext
    sending: ssl.SSLContext

    @classmethod
    def load(cls, certificate: PathLike, key: PathLike | None, authority: PathLike | None, options: str) -> "Tls":
        """With an `authority`, callers and the archive must show a certificate that it signed."""
        try:
            listening = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
            sending = ssl.create_default_context(ssl.Purpose.SERVER_AUTH, cafile=authority)
            for context in (listening, sending):
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InputError(
                f"{options} can't be used ({error.strerror}). "
                "They are PEM files, and the key is the certificate's own, with no passphrase."
            ) from None
        listening.verify_mode = ssl.CERT_REQUIRED if authority else ssl.CERT_NONE
        return cls(listening, sending)


@dataclass(frozen=True)
class NodeSettings:
    host: str
    port: int
    title: str
    callers: Sequence[Caller] = ()
    archive: Archive | None = None
    tls: Tls | None = None
    quiet_seconds: float = QUIET_SECONDS

    def admits(self, address: str, title: str | None = None) -> bool:
        """Before the caller has given its `title`, by its address alone."""
        return not self.callers or any(own.is_at(address) and title in (None, own.title) for own in self.callers)


def _callers(options: DicomOptions) -> Sequence[Caller]:
    callers = [Caller.parse(own) for given in names(options.dicom_allow) for own in given.split(",")]
    if is_loopback(options.dicom_host):
        return callers
    if not (callers and all(caller.networks for caller in callers)):
        raise InputError(
            f"Listening on {options.dicom_host} lets other machines in, and anyone can claim a title. "
            f"Name each with its address, as in {option('dicom_allow', 'TITLE@ADDRESS')}."
        )
    return callers


def node_settings(options: ServeOptions) -> NodeSettings | None:
    """The checked settings, or None if no node is asked for."""
    if options.dicom_port is None:
        if stray := [own.name for own in fields(DicomOptions) if (getattr(options, own.name) or None) != own.default]:
            raise InputError(f"{option(stray[0])} is for the DICOM node, which {option('dicom_port')} starts.")
        return None
    if options.workspace is None:
        raise InputError(f"The DICOM node stores what it receives, so it needs {option('workspace', 'FOLDER')}.")
    if not (find_spec("pynetdicom") and find_spec("highdicom")):
        raise InputError("The DICOM node needs the extra pacs: pip install 'demur[pacs]'.")
    if options.dicom_cert is None and (options.dicom_key or options.dicom_ca):
        raise InputError(f"{option('dicom_key')} and {option('dicom_ca')} need {option('dicom_cert')}.")
    title = checked_title(options.dicom_title, "dicom_title")
    archive = None if options.send_to is None else Archive.parse(options.send_to)
    callers, tls, files = _callers(options), None, f"{option('dicom_cert')} and {option('dicom_key')}"
    if options.dicom_cert is None:
        for host in (options.dicom_host, *([archive.host] if archive else [])):
            refuse_clear_text(host, options.allow_clear_text, f"Give {files}")
    else:
        tls = Tls.load(options.dicom_cert, options.dicom_key, options.dicom_ca, f"{files}, or {option('dicom_ca')},")
    quiet = options.quiet_seconds or QUIET_SECONDS
    return NodeSettings(options.dicom_host, options.dicom_port, title, callers, archive, tls, quiet)
