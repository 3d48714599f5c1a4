"""HTTPS, and the limits on connections before, during and after a handshake."""

import http.client
import json
import select
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from finback.cli.dispatch import build_parser
from finback.cli.tls import tls_context
from finback.core.errors import OptionError
from support.marks import long
from support.scripted import Pause, scripted_model
from support.serving import server_thread
from support.vocabularies import small_vocabulary
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")

PATIENT = dict.fromkeys(("headers_s", "keep_alive_s", "unread_s", "lag_s"), 10 * PATIENCE)
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    for line in (
        "ecparam -genkey -name prime256v1 -out key",
        "ecparam -genkey -name prime256v1 -out other",
        "pkey -in key -aes128 -passout pass:sesame -out locked",
        "req -x509 -key key -out cert -subj /CN=finback -addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    (folder / "both").write_text((folder / "cert").read_text() + (folder / "key").read_text())
    return folder


@pytest.fixture
def context_of(pems, monkeypatch):
    monkeypatch.chdir(pems)
    return lambda flags: tls_context(build_parser().parse_args(["serve", "demo", *flags.split()]))


class Rig:
    """A server that speaks TLS, and sockets to it, all of which close with the test."""

    def __init__(self, stack, context_of):
        self._stack = stack
        self._context_of = context_of
        self._trust = ssl.create_default_context(cafile="cert")

    def start(self, flags="--ssl-certfile both", **settings):
        self.model, self.stage = scripted_model(small_vocabulary(), slots=1, ctx=2**20)
        server = server_thread(self.model, tls=self._context_of(flags), **PATIENT | settings)
        self.url = self._stack.enter_context(server)

    def get(self, path):
        return httpx.get(self.url + path, verify=self._trust, trust_env=False, timeout=PATIENCE)

    def has(self, sample):
        return f"\nfinback_{sample}.0\n" in self.get("/metrics").text

    def connect(self):
        client = self._stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(PATIENCE)
        client.connect(("127.0.0.1", urlsplit(self.url).port))
        return client

    def secure(self, data=b""):
        client = self._trust.wrap_socket(self.connect(), server_hostname="127.0.0.1")
        self._stack.enter_context(client).sendall(data)
        return client

    def post(self, path, document, headers=""):
        body = json.dumps(document)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}"
        return self.secure(f"{head}\r\n\r\n{body}".encode())

    def long_answer(self, tokens, headers=""):
        longest = max(enumerate(self.model.vocabulary.tokens), key=lambda each: len(each[1]))[0]
        return self.post("/detokenize", {"tokens": [longest] * tokens}, headers)


@pytest.fixture
def rig(context_of, caplog):
    with ExitStack() as stack:
        yield Rig(stack, context_of)
    assert not [each for each in caplog.get_records("call") if each.exc_info]


def read_to_end(client):
    data = bytearray()
    with suppress(ConnectionError, ssl.SSLEOFError):
        while part := client.recv(2**16):
            data += part
    return data


@pytest.mark.parametrize(
    "flags",
    [
        "--ssl-certfile both",
        "--ssl-certfile cert --ssl-keyfile key",
        "--ssl-certfile cert --ssl-keyfile locked --ssl-keyfile-password sesame",
    ],
)
def test_https_is_served_and_plain_http_is_not(rig, flags):
    rig.start(flags)
    plain = rig.connect()
    plain.sendall(HEALTH)
    assert b"HTTP" not in read_to_end(plain)
    assert rig.get("/health").json() == {"status": "ok"}
    eventually(lambda: rig.has("connections 1"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-keyfile key", "need --ssl-certfile"),
        ("--ssl-certfile absent", "Cannot read --ssl-certfile absent"),
        ("--ssl-certfile cert --ssl-keyfile absent", "Cannot read --ssl-keyfile absent"),
        ("--ssl-certfile cert", "either it or --ssl-keyfile"),
        ("--ssl-certfile key --ssl-keyfile cert", "must hold a certificate"),
        ("--ssl-certfile cert --ssl-keyfile other", "is not the key of"),
        ("--ssl-certfile cert --ssl-keyfile locked", "missing or wrong"),
        ("--ssl-certfile cert --ssl-keyfile locked --ssl-keyfile-password no", "missing or wrong"),
    ],
)
def test_bad_certificates_are_named(context_of, flags, cause):
    with pytest.raises(OptionError, match=cause):
        context_of(flags)


def test_silence_is_timed_before_during_and_after_the_handshake(rig):
    rig.start(headers_s=1)
    before, during, after = rig.connect(), rig.connect(), rig.secure()
    during.sendall(b"\x16\x03\x01")
    assert [read_to_end(each) for each in (before, during, after)] == [b""] * 3
    assert rig.has('dropped_connections_total{cause="silent"} 3')


def test_unfinished_handshakes_count_towards_the_limit(rig):
    rig.start(max_queue=0, spare_connections=4)
    oldest, *_ = (rig.connect() for _ in range(10))
    assert read_to_end(oldest) == b""
    assert rig.has("connections 4")


def test_an_idle_client_is_let_go_without_its_farewell(rig):
    rig.start(keep_alive_s=1)
    client = rig.secure(HEALTH)
    assert client.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: rig.has("connections 1"))


@pytest.mark.parametrize("tokens", [5000, long(700_000)], ids=["in the kernel", "in our buffers"])
def test_an_unread_answer_is_dropped(rig, tokens):
    rig.start(unread_s=0.3)
    client, hangups = rig.long_answer(tokens), select.poll()
    # The metrics cannot tell, since so short a limit may also drop a connection that asks for them.
    hangups.register(client, select.POLLHUP)
    assert hangups.poll(1000 * PATIENCE)
    assert not read_to_end(client).endswith(b'"}')


@pytest.mark.long
def test_unread_answers_are_bounded_in_bytes(rig):
    rig.start(max_unsent_bytes=1024)
    for _ in range(2):
        assert rig.long_answer(700_000).recv(12) == b"HTTP/1.1 200"
    eventually(lambda: rig.has('dropped_connections_total{cause="unread"} 1'))


def test_a_long_answer_arrives_whole_although_the_server_has_closed(rig):
    rig.start()
    with http.client.HTTPResponse(rig.long_answer(700_000, "Connection: close\r\n")) as response:
        response.begin()
        assert len(json.load(response)["prompt"]) > 700_000


@pytest.mark.long
def test_a_stream_outlasts_the_timeouts_and_ends_when_its_client_leaves(rig):
    rig.start(headers_s=1, unread_s=1)
    with Pause() as pause:
        rig.stage.script = [20, 21, pause]
        client = rig.post("/v1/completions", {"prompt": "a", "stream": True})
        pause.wait()
        for _ in range(2):  # each of these lasts for one timeout
            assert read_to_end(rig.connect()) == b""
        assert rig.has("open_requests 1")
        client.close()
        eventually(lambda: rig.has("open_requests 0"))
