"""The sandbox's own loopback, and the hosts that it is allowed. Every server is the test's own."""

import http.server
import socket
import ssl
import subprocess
import threading

import pytest

from addenda.errors import ConfigError
from addenda.sandbox._access._network import Host, NotAllowed, addresses_of
from tests.support import in_process

pytestmark = pytest.mark.usefixtures("looked_up")

GET = "import urllib.request; urllib.request.urlopen({!r}, timeout=20).read().decode()"


class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        _, redirects, target = self.path.partition("/to/")
        self.send_response(302 if redirects else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(b"page")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body[::-1])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(closing):
    def start(context=None):
        server = closing(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages))
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    servers = []
    yield start
    for server in servers:
        server.shutdown()


def test_a_cell_can_serve_itself_on_a_port_that_the_host_uses_too(any_kernel, box, serve):
    port = (hosts := serve()).server_port
    box.run(
        "import http.server as h, threading; open('a', 'w').write('own')\n"
        f"server = h.HTTPServer(('', {port}), h.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=server.serve_forever, daemon=True).start()"
    )
    assert box.run(GET.format(f"http://localhost:{port}/a")).value == "own"
    assert hosts.seen == []
    assert box.session["access"]["loopback"] == "its own"


def test_an_allowed_host_is_reached_by_name_and_by_address(make_box, serve, any_kernel):
    port = (server := serve()).server_port
    box = make_box(allow_hosts=[f"*.shop.test:{port}", server.address])
    assert box.session["access"]["hosts"] == [f"*.shop.test:{port}", server.address]
    assert box.run(GET.format(f"http://api.shop.test:{port}/a?b=1")).value == "page"
    assert box.run(GET.format(f"http://{server.address}/c")).value == "page"
    assert server.seen == [(f"api.shop.test:{port}", "/a?b=1"), (server.address, "/c")]
    post = f"import httpx; httpx.post('http://api.shop.test:{port}', content=b'ab' * 99999).text"
    assert box.run(post).value == "ba" * 99999


def test_a_host_that_is_not_listed_is_not_reached(make_box, serve, looked_up, any_kernel):
    listed, other = serve(), serve()
    box = make_box(allow_hosts=["shop.test", listed.address])
    by_name, by_address = f"other.test:{listed.server_port}", other.address
    for host in (by_name, by_address):
        for url in (f"http://{host}/", f"http://{listed.address}/to/http://{host}/"):
            cell = box.run(GET.format(url))
            assert cell.error
            assert f"--allow-host {host}" in cell.render()
    through_proxy = (
        f"import httpx, os; httpx.get('http://{by_address}', proxy=os.environ['http_proxy'])"
    )
    assert box.run(f"{through_proxy}.status_code").value == 403
    assert other.seen == []
    assert [path[:4] for _, path in listed.seen] == ["/to/", "/to/"]
    assert "other.test" not in looked_up


def test_a_name_that_leads_to_a_private_address_needs_that_address_too(make_box, serve):
    server = serve()
    cell = make_box(allow_hosts="shop.test").run(
        GET.format(f"http://shop.test:{server.server_port}")
    )
    assert f"--allow-host {server.address}" in cell.notices[-1]
    assert server.seen == []


@pytest.mark.parametrize(
    ("address", "is_public"),
    [
        *((address, False) for address in ("10.0.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0")),
        *((address, False) for address in ("::1", "::ffff:127.0.0.1", "fd00::1", "224.0.1.1")),
        *((address, True) for address in ("93.184.216.34", "2606:4700::1")),
    ],
)
def test_which_addresses_a_name_may_lead_to(monkeypatch, address, is_public):
    """Only the judgement: nothing is looked up or connected to."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (address, 80))])
    if is_public:
        assert addresses_of(Host("a.test", 80), [Host("a.test")]) == [address]
    else:
        with pytest.raises(NotAllowed):
            addresses_of(Host("a.test", 80), [Host("a.test")])


def test_https_works_with_the_users_own_certificate_authority(
    make_box, serve, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=DNS:a.test"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = serve(context)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    box = make_box(allow_hosts=["a.test", server.address])
    get = f"import httpx; httpx.get('https://{{}}.test:{server.server_port}').text"
    assert box.run(get.format("a")).value == "page"
    assert "--allow-host b.test:" in box.run(get.format("b")).render()
    assert "PermissionError" in box.run(f"open({str(key)!r})").error


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", b"x" * 99999], ids=range(3)
)
def test_nonsense_costs_only_its_own_connection(make_box, serve, sent):
    server = serve()
    box = make_box(allow_hosts=["a.test", server.address])
    box.run(
        "import os, socket; port = os.environ['http_proxy'].split(':')[2]\n"
        "with socket.create_connection(('127.0.0.1', port)) as s:\n"
        f"    s.sendall({sent!r})"
    )
    assert box.run(GET.format(f"http://a.test:{server.server_port}")).value == "page"


def test_entries_are_read_strictly(make_box):
    read = ["Example.COM.", "bücher.test:8443", "[::1]:80", "::1"]
    assert [str(Host.parse(text)) for text in read] == [
        *("example.com", "xn--bcher-kva.test:8443", "[::1]:80", "[::1]"),
    ]
    assert not Host.parse("*.a.test").covers(Host("a.test", 80))
    assert not Host.parse("a.test").covers(Host("evila.test", 80))
    for bad in ("https://a.test", "a.test/x", "a.test:0", "a.test:99999", "*", "", "a b"):
        with pytest.raises(ConfigError, match="is not a host"):
            make_box(allow_hosts=[bad])
    for options in ({"allow_net": True}, {"isolation": "none"}):
        with pytest.raises(ConfigError, match="allow_hosts"):
            make_box(allow_hosts=["a.test"], **options)


def test_the_flag_and_the_variable(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    (workspace / "s.json").write_text("[{\"code\": \"finish(session['access']['hosts'])\"}]")
    run = ["run", "go", "-q", "--model", "script:s.json"]
    monkeypatch.setenv("ADDENDA_ALLOW_HOSTS", "a.test:1,b.test")
    assert in_process(*run).stdout == '["a.test:1", "b.test"]\n'
    assert in_process(*run, "--allow-host", "c.test:2").stdout == '["c.test:2"]\n'


def test_localhost_stands_for_its_address(make_box, serve):
    port = (server := serve()).server_port
    box = make_box(allow_hosts=f"localhost:{port}")
    assert box.run(GET.format(f"http://localhost:{port}/a")).error is None
    assert len(server.seen) == 1
