"""A model server on loopback that answers as a test tells it to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from attrs import Factory, frozen


@frozen
class Response:
    """`parts` are sent one by one: a dict as an event, bytes as they are, a number as a pause."""

    parts: object
    status: int = 200
    headers: dict = Factory(dict)


@frozen
class Request:
    path: str
    headers: dict
    raw: bytes
    time: float

    @property
    def body(self):
        return json.loads(self.raw)


def failure(status, error, **headers):
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response(
        [json.dumps(error).encode()], status, {"content-type": "application/json"} | names
    )


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": [choice],
    }


def call_piece(arguments, index=0, id=None, name=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    piece = {"index": index, "function": function} | ({"id": id, "type": "function"} if id else {})
    return chunk(tool_calls=[piece])


END = b"data: [DONE]\n\n"


def says(text, *more):
    return Response([chunk(role="assistant", content=text), chunk("stop"), *more, END])


def calls(code, *more):
    arguments = json.dumps({"code": code})
    pieces = [call_piece(arguments[:5], id="call_a", name="python"), call_piece(arguments[5:])]
    return Response([*pieces, chunk("tool_calls"), *more, END])


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.responses = []
        self.pages = {}
        self.requests = []
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def respond(self, request):
        return self.responses.pop(0)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self._send(
            page if isinstance(page, Response) else failure(200 if page else 404, page or {})
        )

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        if self.path.startswith("/api/"):  # Ollama's pages are asked for by POST
            return self.do_GET()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(request := Request(self.path, headers, raw, time.monotonic()))
        return self._send(self.server.respond(request))

    def _send(self, response):
        self.send_response(response.status)
        for name, value in ({"content-type": "text/event-stream"} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        try:
            for part in response.parts:
                if isinstance(part, dict):
                    name = f"event: {part['type']}\n" if "type" in part else ""
                    self.wfile.write(
                        f"{name}data: {json.dumps(part, ensure_ascii=False)}\n\n".encode()
                    )
                elif isinstance(part, bytes):
                    self.wfile.write(part)
                else:
                    time.sleep(part)
        except OSError:
            self.server.hung_up.set()

    def log_message(self, *_):
        pass
