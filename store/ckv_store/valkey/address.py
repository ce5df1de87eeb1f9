"""What a `valkey://` URL says. No message here quotes anything that could be part of a password."""

import os
import re
import ssl
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from urllib.parse import parse_qsl, unquote

from ckv_store.events import StoreError

Place = tuple[str, int]

_FORM = "valkey[s]://[USER:PASSWORD@]HOST[:PORT][,HOST:PORT...][/DB][?OPTION=VALUE&...]"
_HOST = r"([\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?"
_URL = re.compile(
    rf"(?P<scheme>(?i:valkeys?))://(?:(?P<login>[^?]*)@)?(?P<hosts>{_HOST}(?:,{_HOST})*)"
    r"(?:/(?P<database>\d{0,5}))?(?:\?(?P<options>.*))?",
    re.ASCII,
)
_FILE = (".+", str, "a file")
_FLAG = ("true|false", "true".__eq__, "true or false")
_OPTIONS: dict[str, tuple[str, Any, str]] = {  # The pattern, the conversion, and the pattern in words.
    "ack": ("primary|replicas|disks", lambda text: Ack[text.upper()], "primary, replicas or disks"),
    "min_replicas": (r"\d{1,2}", int, "a small whole number"),
    "prefix": (r"[\w.-]{1,64}", str, "up to 64 letters, digits, dots, dashes and underscores"),
    "timeout": (r"(?:[1-9]\d{0,2}(?:\.\d+)?|0\.[1-9]\d*)", float, "from 0.1 to 999 seconds"),
    "codes_ttl": (r"[1-9]\d{0,8}", int, "a whole number of seconds"),
    "allow_no_aof": _FLAG,
    "allow_eviction": _FLAG,
    "allow_unsafe": _FLAG,
    "tls_ca": _FILE,
    "tls_cert": _FILE,
    "tls_key": _FILE,
}


class Ack(IntEnum):
    """Who must have a write before it is acknowledged."""

    PRIMARY = 0
    REPLICAS = 1
    DISKS = 2


@dataclass(frozen=True)
class Address:
    seeds: tuple[Place, ...]
    tls: bool
    username: str = field(repr=False)
    password: str = field(repr=False)
    database: int
    ack: Ack = Ack.PRIMARY
    min_replicas: int = 0
    prefix: str = "ckv"
    timeout: float = 2.0
    codes_ttl: int = 7 * 86_400
    allow_no_aof: bool = False
    allow_eviction: bool = False
    allow_unsafe: bool = False
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None


def parse(url: str) -> Address:
    """A password in the URL takes precedence over CKV_STORE_PASSWORD."""
    found = _URL.fullmatch(url.strip())
    hosts = re.findall(_HOST, found["hosts"]) if found else []
    seeds = tuple((host.strip("[]"), int(port or 6379)) for host, port in hosts)
    if not found or not all(0 < port < 65536 for _, port in seeds):
        raise StoreError(f"the store's URL must have the form {_FORM}, with its password percent-encoded")
    username, _, password = (found["login"] or "").partition(":")
    address = Address(
        seeds,
        found["scheme"].lower() == "valkeys",
        unquote(username),
        unquote(password) or os.environ.get("CKV_STORE_PASSWORD", ""),
        int(found["database"] or 0),
        **_options(found["options"] or ""),
    )
    if address.username and not address.password:
        raise StoreError("the store's URL has a user but no password; write :PASSWORD@ for a password alone")
    if address.min_replicas and address.ack is Ack.PRIMARY:
        raise StoreError("min_replicas in the store's URL needs ack=replicas or ack=disks")
    if address.allow_no_aof and address.ack is Ack.DISKS:
        raise StoreError("ack=disks in the store's URL needs an AOF; with allow_no_aof, use ack=replicas")
    _check_tls(address)
    return address


def _options(query: str) -> dict[str, Any]:
    options = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name not in _OPTIONS:
            raise StoreError(f"the store's URL has an option that is not one of {', '.join(_OPTIONS)}")
        pattern, convert, words = _OPTIONS[name]
        if name in options or not re.fullmatch(pattern, text, re.ASCII):
            raise StoreError(f"{name} in the store's URL must be given once, as {words}")
        options[name] = convert(text)
    return options


def _check_tls(address: Address) -> None:
    if not (address.tls_ca or address.tls_cert or address.tls_key):
        return
    if not address.tls:
        raise StoreError("the store's URL names TLS files, so it must begin valkeys://")
    if bool(address.tls_cert) != bool(address.tls_key):
        raise StoreError("tls_cert and tls_key in the store's URL must be given together")
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "tls_ca"
    try:
        if address.tls_ca:
            context.load_verify_locations(address.tls_ca)
        if address.tls_cert:
            names = "tls_cert and tls_key"
            context.load_cert_chain(address.tls_cert, address.tls_key, password="")
    except OSError as error:
        reason = "expected unencrypted PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise StoreError(f"cannot use {names} in the store's URL: {reason}") from error
