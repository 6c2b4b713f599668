"""A scheduler that reaches a coordinator over TLS."""

import random
import socket
import sys

import pytest

import gpulease
from gpulease import request


@pytest.fixture
def address(host):
    """A loopback address that no other test has, so that none can take the port during a restart."""
    address = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3)) + ":17460"
    host.serve(f"--listen {address}")
    (host.folder / "ca.pem").write_text(host.run("ca --state-dir state"))
    return address


def token(host, role):
    return host.run(f"token create --role {role} --name {role} --state-dir state")


def connect(host, addresses, token=None):
    return gpulease.Client(addresses, token=token, ca=host.folder / "ca.pem" if sys.version_info < (3, 10) else None)


def test_a_token_is_all_that_a_scheduler_needs(host, address, monkeypatch):
    (host.folder / "token").write_text(token(host, "scheduler") + "\n")
    monkeypatch.setenv("GPULEASE_COORDINATOR", address)
    monkeypatch.setenv("GPULEASE_TOKEN_FILE", str(host.folder / "token"))
    with connect(host, None) as client:
        lease = client.acquire(request("8G", node="a"), user="user1")
        assert (lease.user, lease.terms.caller) == ("user1", "token:scheduler")
        with pytest.raises(gpulease.Invalid, match="socket"):
            client.attach(lease.id, 1)


def test_the_client_follows_the_coordinator_to_another_address(host, address):
    standby = address.replace(":17460", ":17461")
    with socket.create_server((address.partition(":")[0], 17462)) as silent:
        addresses = ["{}:{}".format(*silent.getsockname()), standby, address]
        client = connect(host, addresses, token(host, "scheduler"))
        lease = client.acquire(request("8G"), key="job-1")
    host.server.kill()
    host.serve(f"--listen {standby}")
    with client:
        assert client.acquire(request("8G"), key="job-1").id == lease.id


def test_roles_and_secrets_are_checked(host, address):
    viewer = token(host, "viewer")
    with connect(host, address, viewer) as client:
        assert list(client.list()) == []
        with pytest.raises(gpulease.NotAllowed):
            client.acquire(request("8G"))
    prefix, token_id, _, fingerprint = viewer.split("_")
    with connect(host, address, f"{prefix}_{token_id}_{'0' * 40}_{fingerprint}") as client:
        with pytest.raises(gpulease.Unauthenticated):
            client.get("aaaaaaaa")
    with pytest.raises(gpulease.Invalid) as raised:
        connect(host, address, viewer[:-1])
    assert token_id not in str(raised.value)


def test_only_the_ca_that_the_token_names_is_trusted(host, address):
    own = token(host, "viewer")
    with pytest.raises(gpulease.Unauthenticated if sys.version_info >= (3, 10) else gpulease.Invalid, match="CA"):
        gpulease.Client(address, token=own[:-32] + "0" * 32)

    # A server with a new CA fails the handshake, and so never sees the token.
    host.server.kill()
    (host.folder / "state").rename(host.folder / "old-state")
    host.serve(f"--listen {address}")
    with gpulease.Client(address, token=token(host, "viewer"), ca=host.folder / "ca.pem", patience=0) as client:
        with pytest.raises(gpulease.Unreachable, match="(?i)certificate|handshake"):
            client.get("aaaaaaaa")
