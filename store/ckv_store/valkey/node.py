"""One Valkey server: its connections, whether it is fit to hold events, and what its errors mean."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import valkey
from valkey import exceptions

from ckv_store.events import StoreError
from ckv_store.valkey.address import Address, Place
from ckv_store.valkey.errors import Full, Loading
from ckv_store.valkey.replicas import Replicas
from ckv_store.valkey.vetting import Vetting

Arguments = tuple[Any, ...]

_BROKEN = (exceptions.ValkeyError, OSError)


class Node:
    """Any thread may use it. Once it has failed, calls fail at once, until an `inspect` succeeds."""

    def __init__(self, place: Place, address: Address) -> None:
        self.place, self.name, self._address = place, "Valkey at {}:{}".format(*place), address
        self.failure: StoreError | None = None
        self.replicas = Replicas(address.min_replicas)
        self._vetting = Vetting(self.name, address)
        self._idle: list[valkey.Connection] = []

    def begin(self, commands: Sequence[Arguments]) -> Callable[[], list[Any]]:
        """Sends the commands, and returns a function that waits for their replies.

        An error that Valkey gave is a `ResponseError` there. If it gave no answer, each is a `StoreError`.
        """
        if failure := self.failure:
            return lambda: [type(failure)(*failure.args)] * len(commands)
        return self._begin(commands)

    def ask(self, *command: Any) -> Any:
        return self._checked(self.begin([command])()[0])

    def inspect(self, *, replica: bool = False) -> dict[str, str]:
        """Its INFO. This is the only call that tries a server which has failed."""
        reply, *settings = self._begin(self._vetting.commands())()
        reply = self._checked(reply)
        try:
            info = self._vetting.judge(reply, *settings)  # CONFIG SET may have changed them.
        except StoreError as error:
            raise self._fail(error) from None
        if info["role"] != "master" and info["cluster_enabled"] != "1" and not replica:
            raise self._fail(StoreError(f"{self.name} is a replica; name its primary"))
        self.replicas.update(info)
        self.failure = None
        return info

    def refusal(self, error: exceptions.ResponseError) -> StoreError:
        if isinstance(error, exceptions.OutOfMemoryError):
            return Full(f"{self.name} is full")
        if isinstance(error, exceptions.ReadOnlyError):
            return self._fail(StoreError(f"{self.name} has become a replica"))
        return StoreError(f"{self.name} refused a command: {self._reason(error)}")

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def _checked(self, reply: Any) -> Any:
        if isinstance(reply, Exception):
            raise self.refusal(reply) if isinstance(reply, exceptions.ResponseError) else reply
        return reply

    def _begin(self, commands: Sequence[Arguments], *, reuse: bool = True) -> Callable[[], list[Any]]:
        """A kept connection may have been closed long ago, so its failure earns one more try.

        That is safe because every command of ours may be repeated.
        """
        connection = None
        with suppress(IndexError):
            connection = self._idle.pop() if reuse else None
        kept = connection is not None

        def failed(error: Exception) -> list[Any]:
            if kept and isinstance(error, exceptions.ConnectionError):
                return self._begin(commands, reuse=False)()
            return [self._fail(self._explained(error))] * len(commands)

        def finish() -> list[Any]:
            assert connection
            try:
                replies = [_read(connection) for _ in commands]
            except _BROKEN as error:
                return failed(error)
            self._idle.append(connection)
            return replies

        try:
            connection = connection or self._connect()
            connection.send_packed_command(connection.pack_commands(commands))
        except (*_BROKEN, StoreError) as error:
            replies = failed(error)
            return lambda: replies
        return finish

    def _connect(self) -> valkey.Connection:
        address = self._address
        settings: dict[str, Any] = {
            "db": address.database,
            "username": address.username or None,
            "password": address.password or None,
            "socket_timeout": address.timeout,
            "socket_keepalive": True,
            "lib_name": None,
            "lib_version": None,
        }
        if address.tls:
            files = {"ssl_ca_certs": address.tls_ca, "ssl_certfile": address.tls_cert}
            settings |= files | {"ssl_keyfile": address.tls_key, "ssl_check_hostname": True}
        kind = valkey.SSLConnection if address.tls else valkey.Connection
        connection = kind(host=self.place[0], port=self.place[1], **settings)
        try:
            commands = self._vetting.commands()  # For each connection, since a restart may change settings.
            connection.send_packed_command(connection.pack_commands(commands))
            self._vetting.judge(connection.read_response(), *(_read(connection) for _ in commands[1:]))
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _fail(self, error: StoreError) -> StoreError:
        self.failure = error
        self.close()
        return error

    def _explained(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return error
        if isinstance(error, exceptions.AuthenticationError):
            return StoreError(f"{self.name} needs another password, or none; see CKV_STORE_PASSWORD")
        if isinstance(error, exceptions.TimeoutError):
            return StoreError(f"{self.name} did not answer within {self._address.timeout:g} s")
        if isinstance(error, exceptions.BusyLoadingError):
            return Loading(f"{self.name} is still loading its data")
        return StoreError(f"cannot use {self.name}: {self._reason(error)}")

    def _reason(self, error: Exception) -> str:
        """With its remedy, if that is known. Valkey quotes the arguments of a command that it lacks."""
        address, text = self._address, str(error).partition(", with args")[0]
        if address.password:
            text = text.replace(address.password, "...")
        if isinstance(error, exceptions.NoPermissionError):
            return f"{text}; give that user ~{address.prefix}:* +@all -@dangerous +info +config|get"
        if "IP address mismatch" in text and self.place not in address.seeds:
            return (
                f"{text} The cluster gave that address: on each server, set cluster-announce-hostname to "
                "the name in its certificate, and cluster-preferred-endpoint-type to hostname"
            )
        return text


def _read(connection: valkey.Connection) -> Any:
    try:
        return connection.read_response()
    except exceptions.ResponseError as error:
        return error.with_traceback(None)
