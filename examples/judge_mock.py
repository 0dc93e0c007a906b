"""A stand-in for a judge's server, to try judge.py without a model: python examples/judge_mock.py PORT

It gives 10 to an answer that contains the reference, and 0 to any other. Like a busy server, it refuses one request
in 13. It listens on loopback only.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock


class MockJudge(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.lock = Lock()
        self.requests = self.in_flight = self.most_in_flight = 0


class Handler(BaseHTTPRequestHandler):
    server: MockJudge

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case, server = json.loads(request["messages"][-1]["content"]), self.server
        with server.lock:
            server.requests += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
            is_refused = server.requests % 13 == 0
        time.sleep(0.2)
        with server.lock:
            server.in_flight -= 1
        if is_refused:
            self.send_error(429)
            return
        is_right = str(case["reference"]).lower() in case["answer"].lower()
        verdict = "It has the reference.\nGrade: 10" if is_right else "It lacks the reference.\nGrade: 0"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": verdict}}]}).encode())


if __name__ == "__main__":
    MockJudge(int(sys.argv[1])).serve_forever()
