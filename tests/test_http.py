"""Connections: hang-ups, slow readers, limits and access. Much of this leans on evhttp's internals.

The gateway here is the hasty one: it drops an idle client after 1.5 s, and takes bodies of 1 MiB.
"""

import json
import queue
import resource
import socket
import struct
import subprocess
import time
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

import pytest

from support import scripted
from support.scripted import CHAT, HI, TEXT, connect, deltas, post_bytes, settle, start, user
from support.servers import Cluster, program, wait_for
from support.stand_in import LONG, SPELLINGS

cluster = scripted.cluster
gateway = scripted.gateway
worker = scripted.worker
later = scripted.later

IDLE_S = 1.5
MIB = 2**20


@pytest.fixture(scope="module")
def shared_pair():
    with Cluster() as cluster:
        yield start(cluster, hasty=True, max_context_tokens=MIB)


def read_response(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def read_to_end(client):
    received = b""
    with suppress(ConnectionResetError):
        while more := client.recv(MIB):
            received += more
    return received


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("manner", ["close", "reset", "half close", "flood"])
def test_a_hang_up_cancels_the_work(gateway, worker, stream, manner):
    with connect(gateway) as client:
        client.sendall(post_bytes(stream=stream))
        request = worker.take()
        if manner == "reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if manner == "half close":
            client.shutdown(socket.SHUT_WR)
        elif manner == "flood":
            with suppress(ConnectionError):
                client.sendall(b"x" * MIB)
        else:
            client.close()
        request.wait_for_cancel()
    request.start().say("too late").finish()
    assert settle(gateway, worker) == []


def test_a_hang_up_at_any_moment_leaves_nothing_behind(gateway, worker):
    worker.says("abc")
    for step in range(40):
        with connect(gateway) as client:
            client.sendall(post_bytes(stream=step % 2 == 0, messages=[user("a " * 500)]))
            time.sleep(step / 4000)
    settle(gateway, worker)
    assert gateway.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_pipelined_requests_are_answered_in_order(gateway, worker, stream, together):
    second = post_bytes(headers="Connection: close\r\n")
    with connect(gateway) as client:
        client.sendall(post_bytes(stream=stream) + second * together)
        first = worker.take()
        client.sendall(second * (not together))
        gateway.http.get("/health")  # so the extra bytes have been seen while the first is pending
        first.start().say("~").finish()
        worker.take().start().say("^").finish()
        _, one, two = read_to_end(client).split(b"HTTP/1.1 200 OK")
    assert b'"~"' in one and b'"^"' in two


def test_a_connection_is_reused_until_it_idles(gateway, worker):
    worker.says("a")
    with connect(gateway) as client:
        for stream in [True, False, True]:
            client.sendall(post_bytes(stream=stream))
            assert read_response(client)[0] == 200
        assert read_to_end(client) == b""


def test_expect_continue_and_a_chunked_body(gateway, worker):
    worker.says("a")
    head, body = post_bytes(headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with connect(gateway) as client:
        client.sendall(head + b"\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 100 ")
        client.sendall(body)
        assert read_response(client)[0] == 200
    assert gateway.http.post(CHAT, content=iter([body[:5], body[5:]])).status_code == 200


def test_a_long_silence_ends_neither_kind_of_reply(gateway, worker):
    with connect(gateway) as whole, connect(gateway) as streamed:
        whole.sendall(post_bytes())
        streamed.sendall(post_bytes(stream=True))
        requests = [worker.take(), worker.take()]
        time.sleep(IDLE_S + 0.5)
        for request in requests:
            request.start().say("a").finish()
        assert json.loads(read_response(whole)[1])["choices"][0]["message"]["content"] == "a"
        body = read_response(streamed)[1]
    assert body.startswith(b": keep-alive\n\n" * 2) and body.endswith(b"data: [DONE]\n\n")


def flood_until_stalled(worker):
    """Each pause ends at once while the kernel's buffers still take what is sent."""
    request = worker.take().start()
    for _ in range(1000):
        if request.say([LONG] * 20).cancelled.wait(0.005):
            try:
                request = worker.requests.get(timeout=0.2).start()
            except queue.Empty:
                return
    pytest.fail("40 MB went to a client that reads nothing")


def test_a_slow_reader_pauses_the_work_and_loses_nothing(gateway, worker, later):
    with gateway.stream(CHAT, messages=HI, cache_prompt=False) as events:
        flood_until_stalled(worker)
        texts = later(deltas, events)
        resumed = worker.take().start().say("!").finish()
        assert texts.result() == [SPELLINGS[LONG].decode()] * len(resumed.reply) + ["!"]


def test_a_stalled_reader_is_dropped(gateway, worker):
    hang_ups = gateway.log().count("hung up")

    def dropped():
        if not worker.requests.empty():
            flood_until_stalled(worker)
        return gateway.log().count("hung up") > hang_ups

    with connect(gateway) as client:
        client.sendall(post_bytes(stream=True, cache_prompt=False))
        wait_for(dropped, "the reader to be dropped")
        assert b"[DONE]" not in read_to_end(client)


def test_size_limits(gateway):
    refusal = gateway.http.post(CHAT, content=b" " * (MIB + 1))
    assert refusal.status_code == 413 and str(MIB) in refusal.json()["error"]["message"]
    with connect(gateway) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {3 * MIB}\r\n\r\n".encode())
        assert read_response(client)[0] == 413


def test_requests_beyond_the_memory_budget_are_asked_back(gateway, worker):
    large = {"prompt": [1] * 15_000}  # about 1.3 MiB once parsed
    with gateway.stream(TEXT, **large):
        worker.take()
        refusal = gateway.http.post(TEXT, json=large)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    settle(gateway, worker)
    worker.says("a")
    gateway.complete(**large)


def test_large_bodies_do_not_hold_up_other_requests(cluster, later):
    gateway, worker = start(cluster)
    worker.says("a")
    large = json.dumps({"prompt": "a b " * 500_000}).encode()
    futures = [later(gateway.http.post, TEXT, content=large) for _ in range(6)]
    wait_for(lambda: gateway.metric("gateway_held_bytes") > 4 * len(large), "the large bodies")
    with gateway.stream(CHAT, messages=HI) as events:
        assert deltas(events) == ["a"]
    assert not all(future.done() for future in futures)
    assert {future.result().status_code for future in futures} == {400}


def test_running_out_of_descriptors_pauses_accepting(cluster):
    gateway, _ = start(cluster)
    pid = gateway.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    in_use = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (in_use + 2, limits[1]))
    clients = [connect(gateway) for _ in range(10)]
    wait_for(lambda: gateway.log().count("cannot accept") >= 2, "a second try")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    for client in clients:
        client.close()
    assert gateway.http.get("/health").status_code == 200
    assert gateway.log().count("cannot accept") < 100


def test_with_no_key_foreign_pages_are_kept_out(gateway):
    def status(**headers):
        response = gateway.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
        assert "access-control-allow-origin" not in response.headers
        return response.status_code

    assert status() == status(origin=gateway.url) == 200
    for host in ["localhost:1", "[::1]:8080", "LOCALHOST"]:
        assert status(host=host, origin=f"http://{host}") == 200
    for origin in ["http://page.example", "null", gateway.url + "0", "http://127.0.0.1"]:
        assert status(origin=origin) == 403
    for host in ["page.example:8080", "127.0.0.1.example", "localhost.example"]:
        assert status(host=host) == status(host=host, origin=f"http://{host}") == 403
    assert gateway.http.options(CHAT, headers={"origin": "http://page.example"}).status_code == 403


def test_keys_guard_all_but_health(cluster):
    path = cluster.directory / "keys"
    path.write_bytes(b"\xef\xbb\xbffirst\r\n# comment\r\n\r\n  second \t")
    gateway, _ = start(cluster, "--api-key-file", path)
    for key in ["first", "second"]:
        for headers in [{"authorization": f"bearer {key}"}, {"x-api-key": key}]:
            assert gateway.http.get("/v1/models", headers=headers).status_code == 200
    for key in ["", "firs", "firstx", "# comment"]:
        assert gateway.http.get("/v1/models", headers={"x-api-key": key}).status_code == 401
    for route in [CHAT, TEXT, "/tokenize", "/detokenize", "/metrics", "/unknown"]:
        assert gateway.http.post(route).json()["error"]["code"] == "invalid_api_key"
    assert gateway.http.get("/health").status_code == 200

    page = {"origin": "http://page.example", "host": "proxy.example"}
    preflight = gateway.http.options(CHAT, headers=page)
    assert preflight.status_code == 204
    assert "Authorization" in preflight.headers["access-control-allow-headers"]
    allowed = gateway.http.get("/metrics", headers=page | {"x-api-key": "first"})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, "*")


def failed_start(directory, *options):
    command = [program("gateway/dogear"), "gateway", "--runtime-dir", directory, "--port", "0"]
    result = subprocess.run([*command, *options], capture_output=True, text=True, timeout=60)
    assert result.returncode == 78
    (line,) = result.stderr.splitlines()
    return line


def test_a_busy_port_is_named(gateway, tmp_path):
    line = failed_start(tmp_path, "--port", str(gateway.port))
    assert f"port {gateway.port} on 127.0.0.1 is already in use" in line


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        ("--api-key-file", None, "No such file"),
        ("--api-key-file", b"# none\n\n", "holds no API key"),
        ("--api-key-file", "key".encode("utf-16"), "not UTF-8"),
        ("--chat-template", b"", "is empty"),
        ("--chat-template", b"\n{% if %}", "line 2"),
    ],
)
def test_a_bad_file_stops_the_start(tmp_path, option, content, cause):
    path = tmp_path / "file"
    if content is not None:
        path.write_bytes(content)
    line = failed_start(tmp_path, option, path)
    assert option in line and str(path) in line and cause in line
