import asyncio
import os
import select
import threading
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import psutil
import pytest
from cryptography.hazmat.primitives import serialization

import commutator
from commutator.cli.interpret import interpret
from commutator.protocol.errors import RequestError, SetupError
from commutator.runtime import tls
from commutator.runtime.address import Endpoint
from commutator.runtime.runtime import Runtime
from commutator.runtime.server import Method
from commutator.runtime.stores.memory import MemoryStore
from commutator.runtime.wire import Call, CallerFrame, FramedProtocol, Hello, Proof
from commutator.transfer import claim
from commutator.transfer.messages import send_message
from commutator.transfer.transports import nixl, sockets
from tests.runtime.test_calls import frame
from tests.support.certificates import OURS, THEIRS, issue
from tests.support.waiting import until

ANY = msgspec.msgpack.Decoder()
TEXT = b"a prompt that is nobody's business"
PREFER = {"COMMUTATOR_CLUSTER_TLS": "prefer"}


@pytest.fixture(autouse=True)
def fresh_warnings():
    tls.warn_once.cache_clear()


@pytest.fixture
def sides(tmp_path):
    ours = issue(tmp_path / "ours", OURS)
    return {
        "none": {},
        "require": ours,
        "prefer": ours | PREFER,
        "other CA": issue(tmp_path / "theirs", THEIRS),
        "other CA, trusting ours": issue(tmp_path / "both", THEIRS, [THEIRS, OURS]) | PREFER,
    }


def runtime_with(variables, **options):
    with patch.dict(os.environ, variables):
        return Runtime(MemoryStore(), **options)


async def echo(request):
    yield request


async def serve(runtime):
    return await runtime.serve(Endpoint("n", "c", "e"), {"echo": Method(echo)})


async def ask(connection, request=TEXT):
    return [item async for item in connection.call("echo", request, ANY)]


@asynccontextmanager
async def tapped(port):
    """Yields another port that leads to this one, and all the bytes that pass."""
    seen, copying = bytearray(), []

    async def copy(reader, writer):
        try:
            while data := await reader.read(1 << 20):
                seen.extend(data)
                writer.write(data)
        finally:
            writer.close()

    async def relay(reader, writer):
        onward_reader, onward_writer = await asyncio.open_connection("127.0.0.1", port)
        copying.extend(map(asyncio.create_task, (copy(reader, onward_writer), copy(onward_reader, writer))))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1], seen
    finally:
        server.close()
        for task in copying:
            task.cancel()
        await asyncio.gather(*copying, return_exceptions=True)


# Each is the caller, the server, and whether the traffic is encrypted.
ADMITTED = [
    ("none", "none", False),
    ("none", "prefer", False),
    ("prefer", "none", False),
    ("prefer", "prefer", True),
    ("prefer", "require", True),
    ("require", "prefer", True),
    ("require", "require", True),
]
REFUSED = [
    ("none", "require", "it requires TLS, and this side has no certificate. Give every part --cluster-cert"),
    ("require", "none", "it has no certificate, and this side requires TLS. Give every part --cluster-cert"),
    ("other CA", "require", r"its certificate is not trusted here \(.*\). Every part needs"),
    ("prefer", "other CA, trusting ours", "its certificate is not trusted here"),
    ("other CA, trusting ours", "prefer", r"it refused this side's certificate \(unknown ca\). Every part needs"),
]


@pytest.mark.parametrize(("calling", "serving", "encrypted"), ADMITTED)
async def test_calls_are_encrypted_whenever_both_sides_can(sides, caplog, calling, serving, encrypted):
    async with runtime_with(sides[serving]) as server, runtime_with(sides[calling]) as caller:
        instance = await serve(server)
        async with tapped(instance.port) as (port, seen):
            connection = await caller.dial("127.0.0.1", port, instance.id)
            for request in (TEXT, TEXT * 100_000):
                assert await ask(connection, request) == [request]
    assert (TEXT not in seen) == encrypted
    assert caplog.text.count("is not encrypted") == ({calling, serving} == {"none", "prefer"})


@pytest.mark.parametrize(("calling", "serving", "reason"), REFUSED)
async def test_a_refused_caller_is_told_why(sides, caplog, calling, serving, reason):
    async with runtime_with(sides[serving]) as server, runtime_with(sides[calling]) as caller:
        instance = await serve(server)
        for _ in range(3):
            with pytest.raises(RequestError, match=reason):
                await caller.connect(instance)
        if serving != "none":
            await until(lambda: "No connection with 127.0.0.1: it" in caplog.text)
            assert len(caplog.records) == 1


async def transfer(offering, claiming):
    """Reads and then writes a tensor as from another host, and returns the bytes that crossed the network."""
    source, captured = bytearray(TEXT * 100_000), bytearray()
    async with commutator.Runtime("memory") as runtime:
        for writes in (False, True):
            target = bytearray(len(source))
            with patch.dict(os.environ, offering):
                offer = runtime.offer(target if writes else source, writable=writes)
            async with tapped(offer.ticket["port"]) as (port, seen):
                ticket = offer.ticket | {"socket": None, "port": port}
                with patch.dict(os.environ, claiming):
                    assert await (runtime.write(ticket, source) if writes else runtime.read(ticket, target)) == "tcp"
                await offer.wait()
            assert target == source
            captured += seen
    return captured


@pytest.mark.parametrize(("claiming", "offering", "encrypted"), ADMITTED)
async def test_tensors_are_encrypted_whenever_both_sides_can(sides, monkeypatch, claiming, offering, encrypted):
    # NIXL would go past TLS, so it must be left unused even where it is installed.
    monkeypatch.setattr(nixl, "installed", lambda: encrypted)
    assert (TEXT not in await transfer(sides[offering], sides[claiming])) == encrypted


@pytest.mark.parametrize(("claiming", "offering", "reason"), REFUSED)
async def test_a_refused_transfer_says_why(sides, claiming, offering, reason):
    with pytest.raises(RequestError, match=reason):
        await transfer(sides[offering], sides[claiming])


async def test_a_refusal_is_not_followed_by_a_reset_that_could_discard_it(sides, monkeypatch):
    resets = []

    def send_late(link, message):
        events = select.poll()
        events.register(link, select.POLLRDHUP)
        events.poll(10_000)
        send_message(link, message)
        events.modify(link, select.POLLHUP)
        resets.append(bool(events.poll(100)))

    monkeypatch.setattr(claim, "send_message", send_late)
    async with commutator.Runtime("memory") as runtime:
        with patch.dict(os.environ, sides["require"]):
            offer = runtime.offer(TEXT)
        with (
            patch.dict(os.environ, sides["other CA, trusting ours"]),
            pytest.raises(RequestError, match="it refused this side's certificate"),
        ):
            await runtime.read(offer.ticket | {"socket": None}, bytearray(TEXT))
    assert resets == [False]


@pytest.mark.parametrize("side", ["none", "require"])
async def test_a_writer_that_waits_for_room_learns_at_once_that_the_offer_was_closed(sides, monkeypatch, side):
    receive, receiving = sockets.receive, threading.Event()

    def receive_late(link, view):
        receiving.set()
        hang_up = select.poll()
        hang_up.register(link, select.POLLHUP)
        hang_up.poll()
        receive(link, view)

    monkeypatch.setattr(sockets, "receive", receive_late)
    monkeypatch.setattr("commutator.transfer.transports.nixl.installed", lambda: False)
    with patch.dict(os.environ, sides[side]):
        async with commutator.Runtime("memory") as runtime:
            offer = runtime.offer(bytearray(64 << 20), writable=True)
            writing = asyncio.create_task(runtime.write(offer.ticket | {"socket": None}, bytearray(64 << 20)))
            await until(receiving.is_set)
            await asyncio.sleep(0.2)
            offer.close()
            with pytest.raises(RequestError, match=r"reset by peer|Broken pipe|the connection was closed"):
                await writing


@pytest.mark.parametrize("side", ["none", "require"])
@pytest.mark.parametrize("piece", [1, 1 << 20])
async def test_bytes_may_arrive_in_any_pieces_with_heartbeats_behind_the_proof(sides, monkeypatch, side, piece):
    receive, send = FramedProtocol.data_received, FramedProtocol.send

    def in_pieces(self, data):
        for at in range(0, len(data), piece):
            # A listener takes over once it is admitted.
            (self.data_received if self.admitted and self.hello.heartbeat else partial(receive, self))(
                data[at : at + piece]
            )

    def with_heartbeats(self, message):
        send(self, message)
        if self.serving and isinstance(message, Proof) and self.peer.heartbeat:
            self.transport.write(self.session.encrypt(b"....") if self.session else b"....")

    monkeypatch.setattr(FramedProtocol, "data_received", in_pieces)
    monkeypatch.setattr(FramedProtocol, "send", with_heartbeats)
    async with runtime_with(sides[side]) as server, runtime_with(sides[side]) as caller:
        assert await ask(await caller.connect(await serve(server))) == [TEXT]


def test_a_connection_does_not_keep_the_memory_of_its_largest_frame(sides):
    caller, server = (tls.Session(load(sides["require"]).context(serving=serving)) for serving in (False, True))
    while not server.established:
        caller.decrypt(server.to_send())
        server.decrypt(caller.to_send())
    large = bytes(64 << 20)
    assert len(caller.encrypt(large)) > len(large)
    kept = psutil.Process().memory_info().rss
    del caller
    assert kept - psutil.Process().memory_info().rss < 16 << 20


def test_a_secret_is_followed_through_its_symlinks_and_each_bad_renewal_is_logged(tmp_path, monkeypatch, caplog):
    def renew(number, trusted):
        variables = issue(tmp_path / f"..{number}", OURS, [trusted])
        (tmp_path / "..new").symlink_to(f"..{number}")
        (tmp_path / "..new").replace(tmp_path / "..data")
        return {variable: tmp_path / Path(path).name for variable, path in variables.items()}

    monkeypatch.setattr(tls, "_RETRY_LOAD_S", 0)
    links = renew(0, OURS)
    for link in links.values():
        link.symlink_to(f"..data/{link.name}")
    settings = load({variable: str(link) for variable, link in links.items()})
    for number, trusted in enumerate((THEIRS, OURS, THEIRS), 1):
        before = settings.context(serving=True)
        renew(number, trusted)
        assert (settings.context(serving=True) is before) == (trusted is THEIRS)
    assert caplog.text.count("The certificates from before stay in use") == 2


def test_empty_flags_do_not_mean_plain_traffic():
    with pytest.raises(SetupError, match="--cluster-cert is empty"):
        interpret("run", ["in=http", "out=dyn", "--cluster-cert=", "--cluster-key=", "--cluster-ca="])


async def test_heartbeats_cross_tls_from_a_blocked_loop_and_only_they_count(sides):
    async with runtime_with(sides["require"]) as server, runtime_with(sides["require"]) as caller:
        connection = await caller.connect(await serve(server))
        listener = connection._heartbeat
        listener.missed_heartbeats = 3
        time.sleep(0.6)
        await until(lambda: listener.missed_heartbeats == 0)
        listener.missed_heartbeats = 3
        listener.data_received(b".")
        assert listener.missed_heartbeats == 3


async def test_frames_sent_in_the_clear_behind_the_hello_are_not_run(sides):
    async with runtime_with(sides["require"]) as server:
        instance = await serve(server)
        reader, writer = await asyncio.open_connection("127.0.0.1", instance.port)
        call = CallerFrame([Call(0, "echo", msgspec.msgpack.encode(TEXT))])
        writer.write(b"".join(map(frame, (Hello(1, b"n", instance.id, tls=True), Proof(), call))))
        assert len(await reader.read()) < 64
        writer.close()


async def test_the_secret_is_still_checked(sides):
    async with (
        runtime_with(sides["require"], secret=b"one") as server,
        runtime_with(sides["require"], secret=b"two") as caller,
    ):
        with pytest.raises(RequestError, match="wants the cluster's secret"):
            await caller.connect(await serve(server))


async def test_a_running_cluster_moves_to_another_ca(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tls, "_RETRY_LOAD_S", 0)
    folders = [tmp_path / "server", tmp_path / "caller"]
    async with (
        runtime_with(issue(folders[0], OURS)) as server,
        runtime_with(issue(folders[1], OURS)) as caller,
        runtime_with(issue(tmp_path / "left behind", OURS)) as left_behind,
    ):
        instance = await serve(server)
        first = await caller.connect(instance)
        for authority, trusted in ((OURS, [OURS, THEIRS]), (THEIRS, [OURS, THEIRS]), (THEIRS, [THEIRS])):
            for folder in folders:
                issue(folder, authority, trusted)
                assert await ask(await caller.connect(instance)) == await ask(first) == [TEXT]
        with pytest.raises(RequestError, match="not trusted"):
            await left_behind.connect(instance)

        caplog.clear()
        (folders[0] / "tls.key").write_bytes((folders[1] / "tls.key").read_bytes())
        assert await ask(await caller.connect(instance)) == [TEXT]
        (folders[0] / "tls.crt").unlink()
        assert await ask(await caller.connect(instance)) == [TEXT]
        assert caplog.text.count("The certificates from before stay in use") == 2


def load(variables):
    with patch.dict(os.environ, variables):
        return tls.cluster_tls()


@pytest.mark.parametrize(
    "saved",
    [
        lambda pem: pem.replace(b"\n", b"\r\n"),
        lambda pem: b"\xef\xbb\xbf" + pem,
        lambda pem: b"Bag Attributes\n    friendlyName: x\n" + pem + b"\n\n",
        bytes.rstrip,
    ],
)
def test_files_load_as_people_save_them(tmp_path, saved):
    variables = issue(tmp_path / "with spaces é", OURS)
    for path in map(Path, variables.values()):
        path.write_bytes(saved(path.read_bytes()))
    assert load(variables).required


async def test_an_intermediate_ca_admits_only_its_own(tmp_path):
    own = OURS.create_child_ca()
    async with (
        runtime_with(issue(tmp_path / "a", own)) as server,
        runtime_with(issue(tmp_path / "b", own, [OURS])) as member,
        runtime_with(issue(tmp_path / "c", OURS)) as cousin,
    ):
        instance = await serve(server)
        assert await ask(await member.connect(instance)) == [TEXT]
        with pytest.raises(RequestError, match="refused this side's certificate"):
            await cousin.connect(instance)


def with_password(pem):
    key = serialization.load_pem_private_key(pem, None)
    locked = serialization.BestAvailableEncryption(b"word")
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ca.crt", lambda pem: b"", "Cannot use --cluster-ca .* PEM certificates"),
        ("ca.crt", lambda pem: THEIRS.cert_pem.bytes(), "No peer would accept --cluster-cert .* a CA in .*ca.crt"),
        ("tls.crt", lambda pem: pem.decode().encode("utf-16"), "must be a PEM certificate"),
        ("tls.key", lambda pem: THEIRS.private_key_pem.bytes(), "key values mismatch.* its own PEM key"),
        ("tls.key", with_password, "with no password"),
    ],
)
def test_an_unusable_file_is_named_at_the_start(tmp_path, name, change, message):
    variables = issue(tmp_path, OURS)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(SetupError, match=message):
        load(variables)


def test_wrong_settings_are_named_at_the_start(tmp_path):
    good = issue(tmp_path / "good", OURS)
    for variables, message in (
        (good | {"COMMUTATOR_CLUSTER_CA": ""}, "Pass --cluster-ca, or set COMMUTATOR_CLUSTER_CA"),
        (PREFER, "Pass --cluster-cert"),
        (good | {"COMMUTATOR_CLUSTER_TLS": "on"}, "must be require or prefer"),
        (good | {"COMMUTATOR_CLUSTER_KEY": "/no/such"}, "Cannot read --cluster-key /no/such: No such file"),
        (good | {"COMMUTATOR_CLUSTER_CA": str(tmp_path)}, "Cannot use --cluster-ca"),
        (issue(tmp_path / "old", OURS, not_after=datetime.now(UTC) - timedelta(1)), "certificate has expired"),
    ):
        with pytest.raises(SetupError, match=message):
            load(variables)


async def test_a_required_certificate_stands_in_for_the_secret(sides):
    def offer(variables):
        with patch.dict(os.environ, variables):
            return commutator.Runtime("memory", host="192.0.2.1")._plan_listening()

    assert offer(sides["require"]).host == "192.0.2.1"
    with pytest.raises(SetupError, match="would answer anyone"):
        offer(sides["prefer"])
