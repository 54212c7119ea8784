"""A package registry of the test's own, for pip, uv, npm and cargo, and a proxy of the user's."""

import hashlib
import http.server
import io
import json
import socket
import ssl
import tarfile
import threading
import zipfile

import trustme


def wheel(name, version="1.0"):
    data, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(f"{name}.py", "ANSWER = 42\n")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")
    return data.getvalue()


def tarball(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


class _Server(http.server.ThreadingHTTPServer):
    def __init__(self, handler, context=None):
        super().__init__(("127.0.0.1", 0), handler)
        if context:
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.seen = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Quiet(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class _Pages(_Quiet):
    def do_GET(self):
        registry, said = self.server, self.headers["Authorization"]
        registry.seen.append((self.command, self.path, said))
        page = registry.pages.get(self.path)
        is_barred = registry.login and said != registry.login
        self.send_response(401 if is_barred else 200 if page else 404)
        body = b"" if is_barred or not page else page
        self.send_header(
            "Content-Type", "text/html" if self.path.endswith("/") else "application/json"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_HEAD = do_PUT = do_GET


class Registry(_Server):
    """Serves the package `tiny` at index.test over TLS. Its downloads are at `downloads`."""

    def __init__(self, folder, login=None, downloads="index.test"):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("index.test", "files.test").configure_cert(context)
        self.authority = folder / "authority.pem"
        authority.cert_pem.write_to_path(self.authority)
        super().__init__(_Pages, context)
        self.login, self.host = login, f"index.test:{self.server_port}"
        self.url, files = (
            f"https://{self.host}/team",
            f"https://{downloads}:{self.server_port}/team",
        )
        module = tarball(
            {
                "package/package.json": '{"name": "tiny", "version": "1.0.0"}',
                "package/index.js": "module.exports = 42",
            }
        )
        manifest = '[package]\nname = "tiny"\nversion = "1.0.0"\nedition = "2021"\n'
        crate = tarball(
            {
                "tiny-1.0.0/Cargo.toml": manifest,
                "tiny-1.0.0/src/lib.rs": "pub const ANSWER: u8 = 42;",
            }
        )
        version = {
            "name": "tiny",
            "version": "1.0.0",
            "dist": {"tarball": f"{files}/tiny/-/tiny.tgz"},
        }
        listed = {
            "name": "tiny",
            "vers": "1.0.0",
            "deps": [],
            "features": {},
            "cksum": hashlib.sha256(crate).hexdigest(),
        }
        pages = {
            "/tiny": {
                "name": "tiny",
                "dist-tags": {"latest": "1.0.0"},
                "versions": {"1.0.0": version},
            },
            "/index/config.json": {"dl": f"{files}/crates", "auth-required": bool(login)},
            "/index/ti/ny/tiny": listed,
        }
        pages = {path: json.dumps(page).encode() for path, page in pages.items()}
        pages |= {"/tiny/-/tiny.tgz": module, "/crates/tiny/1.0.0/download": crate}
        for name in ("tiny", "pip"):
            file = f"{name}-1.0-py3-none-any.whl"
            pages[f"/simple/{name}/"] = f'<a href="{files}/files/{file}">{file}</a>'.encode()
            pages[f"/files/{file}"] = wheel(name)
        self.pages = {f"/team{path}": page for path, page in pages.items()}


class _Tunnels(_Quiet):
    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            threading.Thread(target=_copy, args=(far, self.connection), daemon=True).start()
            _copy(self.connection, far)

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.send_response(204)
        self.end_headers()


def _copy(source, target):
    try:
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass


class UsersProxy(_Server):
    """Opens tunnels to the loopback only, and answers plain requests itself."""

    def __init__(self):
        super().__init__(_Tunnels)
