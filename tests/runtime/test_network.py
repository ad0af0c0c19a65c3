import socket
from types import SimpleNamespace

import pytest

from commutator.protocol.errors import SetupError
from commutator.runtime.network import Listening, cluster_secret, listen, plan_listening
from commutator.runtime.stores.location import locate


@pytest.fixture
def interfaces(monkeypatch):
    def install(**addresses):
        entries = {
            name: [SimpleNamespace(address=a, family=socket.AF_INET6 if ":" in a else socket.AF_INET) for a in found]
            for name, found in {"lo": ["127.0.0.1", "::1"], **addresses}.items()
        }
        monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
        monkeypatch.setattr("psutil.net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down") for n in entries})

    return install


def advertised(host):
    return plan_listening(host, 0, None, None, may_be_open=True).advertised_host


def test_the_default_is_loopback():
    assert plan_listening(None, 0, None, locate("etcd://127.0.0.1"), may_be_open=False) == Listening()


def test_detection_skips_what_others_cannot_reach(interfaces):
    interfaces(docker0=["192.0.2.1"], down=["192.0.2.2"], eth0=["169.254.0.9", "fe80::1%eth0", "2001:db8::5"])
    assert advertised("::") == "2001:db8::5"
    with pytest.raises(SetupError, match=r"no IPv4 address.*--advertise-host"):
        advertised("0.0.0.0")
    interfaces(eth0=["2001:db8::5"], eth1=["192.0.2.7"])
    assert advertised("0.0.0.0") == advertised("::") == "192.0.2.7"


def test_a_chosen_address_is_used_as_it_is():
    assert advertised("192.0.2.3") == "192.0.2.3"
    assert plan_listening("0.0.0.0", 5, "worker.test", None, may_be_open=True) == Listening("0.0.0.0", 5, "worker.test")


def test_what_would_be_open_or_unreachable_is_refused():
    with pytest.raises(SetupError, match=r"COMMUTATOR_SECRET.*--insecure-no-secret"):
        plan_listening("0.0.0.0", 0, None, None, may_be_open=False)
    with pytest.raises(SetupError, match="cannot reach a worker on loopback"):
        plan_listening(None, 0, None, locate("etcd://192.0.2.1"), may_be_open=True)
    with pytest.raises(SetupError, match="at least 16"):
        cluster_secret("short")


def test_accepted_connections_send_small_writes_at_once():
    with (
        listen("127.0.0.1", 0, "") as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
