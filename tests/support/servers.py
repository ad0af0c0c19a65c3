"""Real etcd and NATS servers, on loopback."""

import shutil
import socket
import subprocess

import pytest

from tests.support.waiting import wait_for


def free_port(count=1):
    """The first of `count` free ports in a row, below the range that the kernel hands out by itself."""
    while True:
        free_port.next += count
        try:
            for port in range(free_port.next - count, free_port.next):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return free_port.next - count


free_port.next = 21000


def require(program, package):
    if shutil.which(program) is None:
        pytest.skip(f"needs {program}: apt-get install {package}")


class Server:
    def __init__(self, folder, *options):
        require(*self.PROGRAM)
        self.folder = folder
        self.options = options
        self.port = free_port()
        self.url = f"{self.SCHEME}://127.0.0.1:{self.port}"

    def start(self):
        self.folder.mkdir(exist_ok=True)
        log = self.folder / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen([*map(str, self.command())], stdout=output, stderr=output)
        wait_for(lambda: any(sign in log.read_text() for sign in self.READY) or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        return self

    def stop(self, *, wipe=False):
        self.process.kill()
        self.process.wait()
        if wipe:
            shutil.rmtree(self.folder)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Etcd(Server):
    PROGRAM = ("etcd", "etcd-server")
    SCHEME = "etcd"
    READY = ("serving insecure client requests", "serving client requests", "serving client traffic")
    host = "127.0.0.1"

    def command(self):
        client = f"http{'s' if '--cert-file' in self.options else ''}://{self.host}:{self.port}"
        peer = f"http://127.0.0.1:{free_port()}"
        flags = (
            f"--listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} "
            f"--initial-advertise-peer-urls {peer} --initial-cluster default={peer} "
            "--heartbeat-interval 20 --election-timeout 200"
        )
        return ["etcd", "--data-dir", self.folder / "data", *flags.split(), *self.options]


class Nats(Server):
    PROGRAM = ("nats-server", "nats-server")
    SCHEME = "nats"
    READY = ("Server is ready",)
    jetstream = True

    def command(self):
        storage = ("-js", "-sd", self.folder) if self.jetstream else ()
        return ["nats-server", "-a", "127.0.0.1", "-p", self.port, *storage, *self.options]


SERVERS = {"etcd": Etcd, "nats": Nats}


def write_certificates(folder):
    """A CA, and one certificate of its for 127.0.0.1 that serves for servers and clients alike."""
    import trustme

    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    paths = [folder / name for name in ("ca.pem", "cert.pem", "key.pem")]
    for blob, path in zip((authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), paths, strict=True):
        blob.write_to_path(path)
    return paths
