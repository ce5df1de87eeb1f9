"""Who may call what."""

import hmac
import ipaddress
import logging
import socket
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from ckv_models.errors import InputError
from ckv_server.errors import Forbidden, Unauthenticated
from ckv_server.settings import ServerSettings
from ckv_store.events import RESERVED_PREFIX

log = logging.getLogger(__name__)

Guard = Callable[[bytes, Any], None]
"""Given a call's bearer token and its request, raises unless the caller may make it."""


class Access(Enum):
    APP = auto()  # Open until an app token is set.
    HISTORY = auto()  # The admin's once an app token is set, but for load-test users.
    CATALOGUE = auto()  # The admin's once any token is set.
    ADMIN = auto()  # Always the admin's.


def guard_for(access: Access, settings: ServerSettings) -> Guard | None:
    """None if anybody may call."""
    app, admin = settings.app_token.encode(), settings.admin_token.encode()
    if not (app or access is Access.ADMIN or (admin and access is Access.CATALOGUE)):
        return None

    def guard(token: bytes, request: Any) -> None:
        if admin and hmac.compare_digest(token, admin):
            return
        is_app = bool(app) and hmac.compare_digest(token, app)
        open_to_apps = access is Access.APP or (access is Access.HISTORY and _is_load_test(request))
        if is_app and open_to_apps:
            return
        if not (admin or open_to_apps):
            raise Forbidden("this call needs the admin token, and the server has no --admin-token")
        if is_app:
            raise Forbidden("this call needs the admin token")
        raise Unauthenticated("the token is missing or wrong; send it as `authorization: Bearer TOKEN`")

    return guard


def _is_load_test(request: Any) -> bool:
    names = ("user_id",) if hasattr(request, "user_id") else ("from_user_id", "to_user_id")
    return all(getattr(request, name).startswith(RESERVED_PREFIX) for name in names)


def check_exposure(settings: ServerSettings) -> None:
    """Refuses settings that would leave the server more open than they look."""
    for flag, token in (("--app-token", settings.app_token), ("--admin-token", settings.admin_token)):
        if not (token.isascii() and token.isprintable() and token == token.strip()):
            raise InputError(f"{flag} must be printable ASCII, with no line break or outer space")
    if settings.app_token and settings.app_token == settings.admin_token:
        raise InputError("--app-token and --admin-token must differ")
    if _is_loopback(settings.host):
        return
    if not (settings.app_token or settings.tls_client_ca or settings.allow_unauthenticated):
        raise InputError(
            f"--host {settings.host} is reachable beyond this machine: set --app-token or --tls-client-ca, "
            "or pass --allow-unauthenticated"
        )
    if (settings.app_token or settings.admin_token) and not settings.tls_cert:
        log.warning("tokens will cross the network in the clear, unless something else provides TLS")


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot listen on {host!r} (--host): {getattr(error, 'strerror', error)}"
        ) from error
