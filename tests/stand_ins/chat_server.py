"""An OpenAI-compatible server on this machine, which misbehaves as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", token_ids=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [choice | {"token_ids": token_ids}]}


def echo(body):
    return completion(f"New {body['messages'][-1]['content']}")


class Handler(BaseHTTPRequestHandler):
    """`respond(body)` gives a JSON object, a status, a status with its text, or the name of a fault."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        with suppress(OSError):  # the client gave up
            self.answer(self.server.respond(body))

    def answer(self, outcome):
        match outcome:
            case "stall":
                self.server.closing.wait()
            case "trickle":
                self.send(200, "", length=10**6)
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b" ")
            case "hang up":
                pass
            case "cut body":
                self.send(200, '{"choices": [', length=999)
            case "cut json":
                self.send(200, '{"choices": [')
            case int(status):
                self.send(status, "No.")
            case (status, text):
                self.send(status, text)
            case _:
                self.send(200, json.dumps(outcome))

    def send(self, status, text, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(text.encode())))
        if status == 429:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond, self.requests, self.retry_after = echo, [], "0"
        self.closing = threading.Event()

    def questions(self):
        return [request["messages"][-1]["content"] for request in self.requests]


@contextmanager
def chat_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
