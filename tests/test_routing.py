"""Finding workers, choosing among them, and losing them."""

import json

import pytest

from support import scripted
from support.scripted import CHAT, HI, add_worker, assistant, deltas, settle, start, user
from support.servers import wait_for
from support.stand_in import END, EVENTS, LENGTH, TOKEN, StandIn, card, encode

cluster = scripted.cluster
shared_pair = scripted.shared_pair
gateway = scripted.gateway
worker = scripted.worker
later = scripted.later


def assert_unavailable(response):
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["type"] == "server_error"


def test_it_is_healthy_only_while_a_worker_can_serve(cluster):
    cluster.runtime_dir.rmdir()
    gateway = cluster.start_gateway()
    for path in ["/health", "/v1/models"]:
        assert_unavailable(gateway.http.get(path))
    assert_unavailable(gateway.http.post(CHAT, json={"messages": HI}))

    cluster.runtime_dir.mkdir()
    (cluster.runtime_dir / "not-a-socket.sock").touch()
    worker = add_worker(gateway, deaf_hellos=2)
    assert gateway.http.get("/health").json() == {"status": "ok"}

    worker.die()
    gateway.wait_for_log("lost worker stand-in")
    assert_unavailable(gateway.http.get("/health"))
    assert_unavailable(gateway.http.post(CHAT, json={"messages": HI}))
    assert gateway.post("/detokenize", tokens=[97])["prompt"] == "a"

    worker.path.unlink()
    add_worker(gateway, "another").says("back")
    assert gateway.chat(HI)["choices"][0]["message"]["content"] == "back"


def test_a_reply_goes_on_after_its_worker_is_lost(cluster):
    gateway, worker = start(cluster)
    with gateway.stream(CHAT, messages=HI, stream_options={"include_usage": True}) as stream:
        first = worker.take().start(3).say(b"a\xc3")
        events = [next(stream)]
        worker.die()
        second = add_worker(gateway).take()
        second.start().say(b"\xa9b").finish()
        events += stream
    assert second.reply == encode(b"a\xc3")
    assert second.fields | {"id": 0} == first.fields | {"id": 0, "reply": second.fields["reply"]}
    assert deltas(events) == ["a", "é", "b"]
    assert (events[-2]["usage"]["completion_tokens"], events[-2]["cache"]["reused"]) == (5, 3)


@pytest.mark.parametrize(("said", "reason"), [([97, END], "stop"), ([97, 98, 99], "length")])
def test_a_reply_that_was_complete_is_not_sent_again(cluster, later, said, reason):
    gateway, worker = start(cluster)
    future = later(gateway.chat, HI, max_tokens=3)
    request = worker.take().start()
    worker.statistics = {"generated_tokens": len(said)}
    request.say(said)
    wait_for(lambda: gateway.metric("generated_tokens_total") > 0, "the tokens")
    worker.die()
    assert future.result()["choices"][0]["finish_reason"] == reason


def test_the_wait_for_a_worker_is_bounded(cluster, later):
    gateway, worker = start(cluster, hasty=True)
    whole = later(gateway.http.post, CHAT, json={"messages": HI})
    worker.take()
    with gateway.stream(CHAT, messages=HI) as events:
        worker.take()
        worker.die()
        (failure,) = events
    assert "became ready in time" in failure["error"]["message"]
    assert_unavailable(whole.result())


def test_a_request_that_kills_workers_is_given_up(cluster, later):
    gateway, worker = start(cluster)
    future = later(gateway.http.post, CHAT, json={"messages": HI})
    for _ in range(3):
        worker.take()
        worker.die()
        worker = add_worker(gateway)
    assert_unavailable(future.result())
    assert worker.requests.empty()


def test_load_spreads_but_a_conversation_stays(cluster):
    gateway, first = start(cluster)
    second = add_worker(gateway, "second")
    long_turn = [user("a" * 1000)]
    second.says("Hello")
    with gateway.stream(CHAT, messages=HI):
        first.take()
        gateway.chat(long_turn)
    assert second.take_background().text.startswith(second.take().text)

    second.script = None
    with gateway.stream(CHAT, messages=[*long_turn, assistant("Hello"), *HI], n=2):
        assert second.take().prompt == second.take().prompt
    assert first.requests.empty()


def test_a_prompt_goes_only_where_it_fits(cluster):
    gateway, _ = start(cluster, max_context_tokens=64)
    roomy = add_worker(gateway, "roomy")
    roomy.says("a", LENGTH)
    assert gateway.complete(prompt=[1] * 64)["choices"][0]["text"] == "a"


def test_a_worker_with_another_model_stands_by(cluster):
    gateway, first = start(cluster)
    other = cluster.enter_context(StandIn(cluster.runtime_dir, "other", model_name="newer"))
    gateway.wait_for_log("worker other has another model")
    other.says("new")
    with gateway.stream(CHAT, messages=HI, n=16):
        for _ in range(16):
            first.take()
    first.die()
    gateway.wait_for_log("serving newer")
    assert gateway.chat(HI)["model"] == "newer"


def test_a_broken_welcome_is_reported(cluster):
    gateway = cluster.start_gateway()
    broken = card(None)
    broken["vocabulary"]["bytes"] = b"short"
    cluster.enter_context(StandIn(cluster.runtime_dir, card=broken))
    gateway.wait_for_log("cannot use worker stand-in")
    assert_unavailable(gateway.http.get("/health"))


def test_stale_and_unknown_messages_are_skipped(gateway, worker):
    def script(request):
        stale = {"id": request.fields["id"], "kind": TOKEN, "token": 120}
        worker.send(kind=EVENTS, epoch=worker.epoch ^ 2, events={"items": [stale]})
        worker.send(kind=99, novelty=[1])
        worker.send_events([stale | {"id": 2**40}, stale | {"kind": 99}])
        request.start(tier=99).say("a").finish()

    worker.script = script
    reply = gateway.chat(HI)
    assert (reply["choices"][0]["message"]["content"], reply["cache"]["tier"]) == ("a", "unknown")


def test_a_stopping_gateway_tells_its_clients_and_a_new_one_takes_over(cluster, later):
    gateway, worker = start(cluster)
    whole = later(gateway.http.post, CHAT, json={"messages": HI})
    worker.take()
    with gateway.stream(CHAT, messages=HI) as events:
        worker.take()
        gateway.process.terminate()
        (failure,) = events
    assert failure["error"]["message"] == "the server is stopping"
    assert_unavailable(whole.result())
    assert gateway.process.wait() == 0

    gateway = cluster.start_gateway("--port", gateway.port)
    gateway.wait_until_ready()
    assert settle(gateway, worker) == []


@pytest.mark.parametrize("padding", ["", "a"])
def test_a_template_error_quotes_the_client_only_to_the_client(cluster, padding):
    template = "{{ raise_exception('No: ' + messages[0].content) }}"
    gateway, _ = start(cluster, "--verbose", template=template)
    text = f'secret "%s\n{padding}' + "é" * 1000  # one padding has the cut fall inside a character
    refusal = gateway.http.post(CHAT, json={"messages": [user(text)]})
    message = json.loads(refusal.content.decode())["error"]["message"]
    assert refusal.status_code == 400 and f"No: {text[:100]}" in message
    assert "status 400" in gateway.log() and "secret" not in gateway.log()


def test_the_template_can_be_supplied(cluster):
    gateway, worker = start(cluster, template=None)
    worker.says("a")
    refusal = gateway.http.post(CHAT, json={"messages": HI})
    assert refusal.status_code == 400 and "template" in refusal.json()["error"]["message"]
    gateway.stop()

    path = cluster.directory / "template.jinja"
    path.write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}\r\n")
    gateway = cluster.start_gateway("--chat-template", path)
    gateway.wait_until_ready()
    gateway.chat(HI)
    assert worker.take().text == "Q:\nHi"
