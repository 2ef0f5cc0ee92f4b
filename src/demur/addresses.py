"""Network addresses: which are this machine's alone, and the rule for the others."""

import ipaddress

from demur.errors import InputError, option


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_clear_text(host: str, is_allowed: bool, use_tls: str) -> None:
    """For a connection without TLS. `use_tls` says how to turn it on."""
    if not (is_loopback(host) or is_allowed):
        raise InputError(
            f"With {host}, patient data would cross the network unencrypted. {use_tls}, or add "
            f"{option('allow_clear_text', True)} if the network or a proxy protects it."
        )
