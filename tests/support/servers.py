"""Servers on loopback, and a plain client."""

import contextlib
import http.client
import json
import socket
import threading

import uvicorn


@contextlib.contextmanager
def running(app, **config):
    """Yields the port."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none", **config))
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(30)


def ask(port, body=None, path="/v1/systemone", **headers):
    """The status, the JSON and the headers of the reply."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        link.request("GET" if body is None else "POST", path, data, headers)
        reply = link.getresponse()
        return reply.status, json.loads(reply.read()), reply.headers


def begin(port, body, missing=0):
    """An open connection on which all but the last bytes of a request have been sent."""
    data = json.dumps(body).encode()
    link = socket.create_connection(("127.0.0.1", port), timeout=120)
    head = f"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    link.sendall(head.encode() + data[: len(data) - missing])
    return link
