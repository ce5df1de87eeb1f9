"""The server's TLS."""

import ssl

import grpc

from ckv_models.errors import InputError
from ckv_server.settings import ServerSettings


def server_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    """None without TLS. The files are tried with `ssl` first, since gRPC would not say what is wrong."""
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InputError("TLS needs both --tls-cert and --tls-key")
    context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert and --tls-key"
    try:
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            flags = "--tls-client-ca"
            context.load_verify_locations(client_ca)
    except ssl.SSLError as error:
        raise InputError(
            f"cannot use {flags}: expected matching, unencrypted PEM ({error.reason})"
        ) from error
    except OSError as error:
        raise InputError(f"cannot read {flags}: {error.strerror}") from error
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())], client_ca and client_ca.read_bytes(), bool(client_ca)
    )
