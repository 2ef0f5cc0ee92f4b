"""Where the node listens, whom it lets in and where it sends, from the options as users type them."""

import ipaddress
import re
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from demur.errors import InputError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_TITLE = re.compile(r"[ -\[\]-~]{1,16}")
_ARCHIVE = re.compile(r"(?P<title>.+)@\[?(?P<host>[^@\[\]\s]+?)\]?:(?P<port>[0-9]{1,5})")


def checked_title(text: str, flag: str) -> str:
    if not _TITLE.fullmatch(text.strip()):
        raise InputError(f"{flag}: a DICOM title has 1 to 16 ASCII characters and no backslash, unlike {text!r}.")
    return text.strip()


def _networks(host: str) -> tuple[Network, ...]:
    try:
        return (ipaddress.ip_network(host.strip("[]"), strict=False),)
    except ValueError:
        if not re.fullmatch(r"[\w.-]*[A-Za-z][\w.-]*", host):
            raise InputError(f"--dicom-allow: {host!r} is no address, network or host name. Give no port.") from None
    try:
        return tuple(ipaddress.ip_network(found[4][0]) for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        raise InputError(f"--dicom-allow: the host {host!r} is not known here. Give its IP address.") from None


@dataclass(frozen=True)
class Caller:
    """With no `networks`, it may call from anywhere."""

    title: str
    networks: tuple[Network, ...]

    @classmethod
    def parse(cls, text: str) -> "Caller":
        title, at, host = text.rpartition("@") if "@" in text else (text, "", "")
        if not at and re.fullmatch(r"[0-9.]+\.[0-9/]+", text.strip()):
            raise InputError(f"--dicom-allow takes TITLE@ADDRESS, such as PACS@{text.strip()}.")
        return cls(checked_title(title, "--dicom-allow"), _networks(host.strip()) if at else ())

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
            raise InputError(f"--send-to takes TITLE@HOST:PORT, such as ORTHANC@127.0.0.1:4242, not {text!r}.")
        return cls(checked_title(found["title"], "--send-to"), found["host"], int(found["port"]))


@dataclass(frozen=True)
class Tls:
    listening: ssl.SSLContext
    sending: ssl.SSLContext

    @classmethod
    def load(cls, certificate: Path, key: Path | None, authority: Path | None) -> "Tls":
        """With an `authority`, callers and the archive must show a certificate that it signed."""
        try:
            listening = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
            sending = ssl.create_default_context(ssl.Purpose.SERVER_AUTH, cafile=authority)
            for context in (listening, sending):
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InputError(
                f"--dicom-cert, --dicom-key or --dicom-ca can't be used ({error.strerror}). They are PEM files, and "
                "the key is the certificate's own, with no passphrase."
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

    def admits(self, address: str, title: str | None = None) -> bool:
        """Before the caller has given its `title`, by its address alone."""
        return not self.callers or any(own.is_at(address) and title in (None, own.title) for own in self.callers)
