"""Fixtures and shorthands for the tests that put a real gateway before a stand-in worker."""

import json
import os
import queue
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import PATIENCE_S, SANITIZER_REPORT, Cluster, program, wait_for
from support.stand_in import StandIn

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content} | fields


HI = [user("Hi")]
HI_PROMPT = "<|turn|>user\nHi<|end|><|turn|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def deltas(events, key="content"):
    chunks = [event for event in events if event != "[DONE]" and event.get("choices")]
    return [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get(key))]


def connect(gateway):
    return socket.create_connection(("127.0.0.1", gateway.port), PATIENCE_S)


def post_bytes(path=CHAT, headers="", **fields):
    body = json.dumps({"messages": HI} | fields)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def add_worker(gateway, name="stand-in", **options):
    """Returns once the gateway has welcomed it."""
    cluster = gateway.cluster
    known = gateway.log().count(f"worker {name} is ready")
    worker = cluster.enter_context(StandIn(cluster.runtime_dir, name, **options))
    wait_for(lambda: gateway.log().count(f"worker {name} is ready") > known, f"worker {name}")
    return worker


def wait_for_state(gateway, name, state):
    def reached():
        workers = gateway.http.get("/admin/workers").json()["workers"]
        return any((worker["name"], worker["state"]) == (name, state) for worker in workers)

    wait_for(reached, f"worker {name} to be {state}")


def assert_unavailable(response):
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["type"] == "server_error"


def cache_command(gateway, *words, fails=False, **variables):
    """What `dogear cache` prints, or if it is to fail, its complaint."""
    url = ["--url", gateway.url] if gateway else []
    done = subprocess.run(
        [program("gateway/dogear"), "cache", *url, *words],
        env=os.environ | {"DOGEAR_API_KEY": ""} | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert bool(done.returncode) == fails and not SANITIZER_REPORT.search(done.stderr), done.stderr
    return done.stderr if fails else done.stdout


def start(cluster, *options, hasty=False, **worker_options):
    gateway = cluster.start_gateway(*options, hasty=hasty)
    return gateway, add_worker(gateway, **worker_options)


def settle(gateway, worker):
    """Returns the background requests that the worker got, once no more can be on their way."""
    wait_for(lambda: gateway.metric("gateway_held_bytes") == 0, "the gateway's requests to end")
    worker.says("")
    gateway.complete(prompt="marker", cache_prompt=False)
    worker.script = None
    worker.requests = queue.Queue()
    return [worker.take_background() for _ in range(worker.background.qsize())]


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_pair():
    with Cluster() as cluster:
        yield start(cluster)


@pytest.fixture
def gateway(shared_pair):
    yield shared_pair[0]
    settle(*shared_pair)


@pytest.fixture
def worker(shared_pair):
    return shared_pair[1]


@pytest.fixture
def later():
    """Runs a call on another thread, and returns its future."""
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)
