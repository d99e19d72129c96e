"""A stand-in for RunPod's job queue, for its real SDK to poll."""

import json
import queue
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, urlsplit

from .loopback import running
from .processes import SPOUT, Server


class Queue(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.jobs, self.stops = queue.Queue(), queue.Queue()
        self.results, self.streamed = defaultdict(list), defaultdict(list)
        self.polls = []
        self._numbers = count()

    def add(self, job_input):
        job = f"job{next(self._numbers)}"
        self.jobs.put({"id": job, "input": job_input})
        return job

    def result(self, job):
        return self.worker.wait_for(lambda: self.results[job], 200)[0]

    def run(self, job_input):
        return self.result(self.add(job_input))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(queue.Empty):
            if "job-stop" in self.path:
                return self.reply(200, {"jobsToStop": [self.server.stops.get(timeout=0.3)]})
            self.server.polls.append(parse_qs(urlsplit(self.path).query))
            job = self.server.jobs.get(timeout=0.3)
            return self.reply(200, [job] if "batch" in self.path else job)
        return self.reply(204)

    def do_POST(self):
        _, kind, job = urlsplit(self.path).path.split("/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (self.server.results if kind == "done" else self.server.streamed)[job].append(body)
        self.reply(200, {})

    def reply(self, status, body=None):
        data = b"" if body is None else json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def worker(*flags, command=(*SPOUT, "runpod"), variables=None, **settings):
    with running(Queue()) as jobs:
        url = f"http://127.0.0.1:{jobs.server_port}"
        variables = (variables or {}) | {
            "RUNPOD_WEBHOOK_GET_JOB": f"{url}/job-take/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{url}/done/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{url}/stream/$ID?gpu=none",
            "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",  # They probe the network.
            "RUNPOD_SKIP_GPU_CHECK": "true",
        }
        with Server(
            *flags, command=command, ready="Starting Serverless Worker()", variables=variables, **settings
        ) as server:
            server.queue, jobs.worker = jobs, server
            yield server
