"""Reaches a coordinator over TLS, with nothing but its address and a token."""

from __future__ import annotations

import hashlib
import os
import queue
import re
import socket
import ssl
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc

from ._errors import Error, Invalid, Unauthenticated, Unreachable

_DEFAULT_PORT = 7460
_DIAL_TIMEOUT = 5
# A coordinator's own CA signs for nobody else, so a certificate with this name is good at any address.
_COORDINATOR_NAME = "coordinator.gpulease.invalid"

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Coordinator(NamedTuple):
    address: _Address
    ca: bytes
    name: str


class Cluster:
    """The addresses at which a cluster's coordinator may be, and a token for it."""

    def __init__(self, addresses: str | Iterable[str], token: str | None, ca: str | os.PathLike[str] | None) -> None:
        self._addresses = [_address(it) for it in (addresses.split(",") if isinstance(addresses, str) else addresses)]
        if not self._addresses:
            raise Invalid("the list of coordinators is empty")
        self._token = _token(token)
        self._ca = None if ca is None else _read(ca)
        if ca is None and sys.version_info < (3, 10):
            raise Invalid(
                "Python 3.9 cannot find the CA by a token", "save what `gpulease ca` prints, and give it as ca="
            )

    def connect(self) -> grpc.Channel:
        """Tries all of the addresses at once. Only the leader has its port open."""
        results: queue.SimpleQueue[_Coordinator | Error] = queue.SimpleQueue()
        for address in self._addresses:
            threading.Thread(target=lambda at: results.put(self._probe(at)), args=[address], daemon=True).start()
        failures = []
        for _ in self._addresses:
            found = results.get()
            if isinstance(found, Error):
                failures.append(found)
                continue
            credentials = grpc.composite_channel_credentials(
                grpc.ssl_channel_credentials(found.ca), grpc.access_token_call_credentials(self._token)
            )
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", found.name)]
            return grpc.secure_channel(f"dns:///{found.address}", credentials, options)
        failures.sort(key=lambda failure: (isinstance(failure, Unreachable), failure.cause))
        raise type(failures[0])("; ".join(failure.cause for failure in failures), failures[0].hint)

    def _probe(self, address: _Address) -> _Coordinator | Error:
        """Fetches the CA that the token names, which the server sends at the end of its chain.

        This handshake trusts nothing and carries nothing. gRPC makes another, and verifies the server by that CA before
        it sends the token.
        """
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        try:
            with socket.create_connection(address, _DIAL_TIMEOUT) as plain, context.wrap_socket(plain) as tls:
                own = tls.getpeercert(binary_form=True) or b""
                ca = self._ca or self._pinned(_chain(tls))
        except (OSError, ValueError) as error:
            hint = "check the address, that `gpulease coordinator` runs there, and any firewall"
            return Unreachable(f"no coordinator answers at {address}: {error}", hint)
        if not ca:
            hint = "the token is another cluster's, or the coordinator's CA has changed; make a new token there"
            return Unauthenticated(f"the server at {address} does not have the CA that the token names", hint)
        return _Coordinator(address, ca, _COORDINATOR_NAME if _COORDINATOR_NAME.encode() in own else address.host)

    def _pinned(self, chain: list[bytes]) -> bytes | None:
        fingerprint = self._token.rpartition("_")[2]
        ca = next((der for der in chain if hashlib.sha256(der).hexdigest().startswith(fingerprint)), None)
        return ca and ssl.DER_cert_to_PEM_cert(ca).encode()


def _chain(tls: ssl.SSLSocket) -> list[bytes]:
    if sys.version_info >= (3, 13):
        chain = tls.get_unverified_chain()
    else:
        # The same call, before it was made public.
        certificates = tls._sslobj.get_unverified_chain() or ()  # type: ignore[attr-defined]
        chain = [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in certificates]
    return chain


def _address(text: str) -> _Address:
    try:
        parts = urlsplit("//" + text.strip().removeprefix("https://").rstrip("/"))
        if parts.hostname and parts.port != 0 and not (parts.path or parts.username):
            return _Address(parts.hostname, parts.port or _DEFAULT_PORT)
    except ValueError:
        pass
    raise Invalid(f"{text!r} is not an address", f"write HOST:PORT, such as head-node:{_DEFAULT_PORT}")


def _token(text: str | None) -> str:
    """An error never repeats the text, which may be most of a secret."""
    if text is None:
        file = os.environ.get("GPULEASE_TOKEN_FILE")
        text = _read(file).decode(errors="replace") if file else os.environ.get("GPULEASE_TOKEN")
    if text is None:
        raise Invalid("a coordinator needs a token", "give token= or GPULEASE_TOKEN; `gpulease token create` makes one")
    text = text.strip(" \t\r\n\ufeff\"'")
    if not re.fullmatch(r"gpl1_[0-9a-f]{8}_[0-9a-f]{40}_[0-9a-f]{32}", text):
        raise Invalid("that is not a gpulease token", "copy all of the one line that `gpulease token create` printed")
    return text


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
