"""Tokens, TLS, exposure and logs."""

import json
import logging
import subprocess
import sys
from dataclasses import fields
from itertools import product

import pytest

from ckv.serving import serve
from ckv_models.errors import InputError
from ckv_server.handlers.access import check_exposure
from ckv_server.logs import JsonFormatter
from ckv_server.rpc.tls import server_credentials
from ckv_server.settings import ServerSettings
from ckv_store.events import RESERVED_PREFIX
from collectivekv import Client, ClientError, Event, RecommendRequest
from service_harness import ADMIN, NotStarted, Server, ckv, events_of, refused

APP = "app-secret"
CALLS = {
    "app": [
        lambda client: client.ingest([]),
        lambda client: client.recommend("u"),
        lambda client: client.batch_recommend([RecommendRequest()]),
        lambda client: list(client.stream_recommend([RecommendRequest()])),
        lambda client: client.rank("u", ["item-1"]),
        lambda client: client.similar_items("item-1"),
        lambda client: client.get_items(["item-1"]),
        lambda client: client.delete_user(f"{RESERVED_PREFIX}1"),
    ],
    "history": [
        lambda client: client.get_history("u"),
        lambda client: client.delete_user("u"),
        lambda client: client.delete_events("u", ["e"]),
    ],
    "catalogue": [lambda client: client.update_items([])],
    "admin": [lambda client: client.get_model(), lambda client: client.load_model("bundle")],
}
OK, WHO, NO = "OK", "UNAUTHENTICATED", "PERMISSION_DENIED"


def outcome(call, client):
    try:
        call(client)
    except ClientError as error:
        return error.code.name
    return OK


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, {None: [OK, OK, OK, NO], ADMIN: [OK, OK, OK, NO]}),
        ({"CKV_ADMIN_TOKEN": ADMIN}, {None: [OK, OK, WHO, WHO], ADMIN: [OK] * 4}),
        ({"CKV_APP_TOKEN": APP}, {None: [WHO, NO, NO, NO], " ": [WHO, NO, NO, NO], APP: [OK, NO, NO, NO]}),
        (
            {"CKV_APP_TOKEN": APP, "CKV_ADMIN_TOKEN": ADMIN},
            {None: [WHO] * 4, APP[:-1]: [WHO] * 4, APP: [OK, NO, NO, NO], ADMIN: [OK] * 4},
        ),
    ],
)
def test_each_token_opens_what_it_should(bundle_path, tmp_path, env, expected):
    with Server(bundle_path, tmp_path, "--http-port", 0, env=env) as server:
        for (token, codes), transport in product(expected.items(), ("grpc", "http")):
            client = server.client(transport, token=token)
            assert [{outcome(call, client) for call in calls} for calls in CALLS.values()] == [
                {code} for code in codes
            ]
        refused(expected[None][3], server.client().rollback_model)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(bundle_path, tmp_path, pem, mutual):
    flags = ["--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"]
    flags += ["--tls-client-ca", pem / "client.crt"] * mutual
    with Server(bundle_path, tmp_path, *flags, "--http-port", 0) as server:

        def reaches(trusted, name=None):
            own = {"tls_cert": pem / f"{name}.crt", "tls_key": pem / f"{name}.key"} if name else {}
            clients = [
                server.client(how, tls_ca=trusted and pem / trusted, **own) for how in ("grpc", "http")
            ]
            [reached] = {outcome(Client.recommend, client) == OK for client in clients}
            return reached

        assert reaches("server.crt", "client")
        assert reaches("server.crt") == reaches("server.crt", "stranger") == (not mutual)
        assert not reaches(None) and not reaches("stranger.crt", "client")
        files = [
            "--tls-ca",
            pem / "server.crt",
            "--tls-cert",
            pem / "client.crt",
            "--tls-key",
            pem / "client.key",
        ]
        assert ckv("recommend", "u", "--target", server.target, *files)["source"] == "popular"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tls_client_ca": "client.crt"}, "needs both"),
        ({"tls_cert": "server.crt", "tls_key": "client.key"}, "MISMATCH"),
        ({"tls_cert": "missing", "tls_key": "server.key"}, "No such file"),
        (
            {"tls_cert": "server.crt", "tls_key": "server.key", "tls_client_ca": "client.key"},
            "--tls-client-ca",
        ),
    ],
)
def test_unusable_tls_files_are_explained(pem, files, message):
    with pytest.raises(InputError, match=message):
        server_credentials(ServerSettings(**{setting: pem / name for setting, name in files.items()}))


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_listening_beyond_loopback_needs_authentication_or_an_opt_out(host, tmp_path):
    """Only the settings are checked: nothing listens."""
    for weak in ({}, {"admin_token": ADMIN}, {"tls_cert": tmp_path}):
        with pytest.raises(InputError, match="--allow-unauthenticated"):
            check_exposure(ServerSettings(host=host, **weak))
    for enough in ({"app_token": APP}, {"tls_client_ca": tmp_path}, {"allow_unauthenticated": True}):
        check_exposure(ServerSettings(host=host, **enough))


@pytest.mark.parametrize(("app", "message"), [(ADMIN, "must differ"), ("secret\n", "line break")])
def test_a_useless_token_stops_the_server(bundle_path, tmp_path, app, message):
    with pytest.raises(NotStarted, match=message):
        Server(bundle_path, tmp_path, "--app-token", app, "--admin-token", ADMIN)


def test_every_setting_is_a_flag_and_a_variable():
    variables = {parameter.name: parameter.envvar for parameter in serve.params}
    assert variables == {
        name: f"CKV_{name.upper()}" for name in ["bundle", "store", *(f.name for f in fields(ServerSettings))]
    }


def test_logs_are_free_of_user_data_and_tokens(bundle_path, tmp_path, transport):
    with Server(bundle_path, tmp_path, "--admin-token", ADMIN, "--http-port", 0) as server:
        client = server.client(transport, token=ADMIN)
        client.recommend("secret-user", events=[*events_of(range(50)), Event(item_id="secret-item")])
        refused("INVALID_ARGUMENT", client.recommend, "secret-user" * 99)
        refused("INVALID_ARGUMENT", client.load_model, "secret-path")
        client.delete_user("secret-user")
    assert len([json.loads(line)["level"] for line in server.log.splitlines()]) >= 4
    assert "secret" not in server.log


def test_an_exceptions_text_is_not_logged():
    try:
        {}["secret-user"]
    except KeyError:
        record = logging.LogRecord(
            "asyncio", logging.ERROR, "", 0, "Exception in f('secret')", (), sys.exc_info()
        )
    line = JsonFormatter().format(record)
    assert json.loads(line)["exception"] == "KeyError" and "secret" not in line


def test_a_caller_who_leaves_as_its_reply_is_written_is_no_error():
    program = """
import logging
from grpc._cython.cygrpc import ExecuteBatchError
from ckv_server.logs import use_json_logs

use_json_logs("info")
for error in (ExecuteBatchError(), KeyError()):
    logging.getLogger("grpc._cython.cygrpc").error("a call failed", exc_info=error)
"""
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["exception"] for line in log.splitlines()] == ["KeyError"]
