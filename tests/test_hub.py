"""hf: models: what is downloaded, how it is cached, and what happens when the hub misbehaves."""

import fcntl
import json
import os
import pty
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from support import vision
from support.hub import REPOSITORY, Hub, digest
from support.servers import program

WEIGHTS = "model.safetensors"
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    WEIGHTS: random.Random(1).randbytes(1_500_000),
}
UNNEEDED = {"README.md": b"hello", "onnx/model.onnx": b"onnx", "extra.safetensors": b"extra"}
GGUF = {
    "m-Q4_K_M.gguf": b"q4km",
    "m-Q4_K.gguf": b"q4k",
    "m-BF16.gguf": b"bf16",
    "m.f16.gguf": b"f16",
    "mmproj-F16.gguf": b"vision",
    "big one/m#-Q8_0-00001-of-00002.gguf": b"first",
    "big one/m#-Q8_0-00002-of-00002.gguf": b"second",
}


class Client:
    """Resolves models against the mock hub, with a Hugging Face home of its own."""

    def __init__(self, hub, home):
        self.home = home
        self.cache = home / "hub"
        self.blobs = self.cache / "models--org--model/blobs"
        sanitizers = {name: value for name, value in os.environ.items() if "SAN_OPTIONS" in name}
        self.environment = sanitizers | {"HF_HOME": str(home), "HF_ENDPOINT": hub.url() + "/"}

    def start(self, model=f"hf:{REPOSITORY}", *options, stderr=subprocess.PIPE, **variables):
        command = [program("tests/tools/resolve_model"), "--model", model, *options]
        environment = self.environment | variables
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def resolve(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        model, *self.towers = map(Path, output.splitlines())
        return model

    def failure(self, *arguments, status=78, **variables):
        process = self.start(*arguments, **variables)
        log = process.communicate(timeout=60)[1]
        assert process.returncode == status, log
        return log.splitlines()[-1]


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.files = UNNEEDED | NEEDED
        yield hub


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def starts_of_weights(hub):
    return [start for path, start in hub.downloads if path == WEIGHTS]


def leave_partial(client, content):
    client.blobs.mkdir(parents=True)
    (client.blobs / f"{digest(WEIGHTS, NEEDED[WEIGHTS])}.incomplete").write_bytes(content)


def test_a_path_is_left_alone(client, tmp_path, monkeypatch):
    (tmp_path / "some/folder").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for path in ["some/folder", "some/absent.gguf", "./absent", "/absent/folder"]:
        assert client.resolve(path) == Path(path)


def test_downloads_what_is_needed_once(hub, client):
    folder = client.resolve()
    assert contents(folder) == NEEDED
    hub.downloads.clear()
    assert client.resolve() == folder
    assert hub.downloads == []


def test_downloads_the_shards_that_the_index_names(hub, client):
    index = {"weight_map": {"a": "s1.safetensors", "b": "s2.safetensors", "c": "s1.safetensors"}}
    needed = {path: content for path, content in NEEDED.items() if path != WEIGHTS}
    needed |= {"s1.safetensors": b"1", "s2.safetensors": b"2"}
    needed["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.files = needed | UNNEEDED
    folder = client.resolve()
    assert contents(folder) == needed

    (folder / "s2.safetensors").resolve().unlink()
    assert "s2.safetensors is missing" in client.failure(HF_HUB_OFFLINE="1")
    assert contents(client.resolve()) == needed


@pytest.mark.parametrize(
    ("quant", "paths"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k", ["m-Q4_K.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", [path for path in GGUF if "Q8_0" in path]),
    ],
)
def test_chooses_gguf_files(hub, client, quant, paths):
    hub.files = GGUF
    found = client.resolve(f"hf:{REPOSITORY}{quant}")
    snapshot = client.blobs.parent / "snapshots" / hub.commit
    assert found == snapshot / paths[0]
    assert contents(snapshot) == {path: GGUF[path] for path in [*paths, "mmproj-F16.gguf"]}
    assert "images are off" in client.log
    assert client.resolve(f"hf:{REPOSITORY}{quant}", HF_HUB_OFFLINE="1") == found


@pytest.mark.parametrize(
    ("files", "model", "cause"),
    [
        (GGUF, "hf:org/model:Q2_K", "one of: m-Q4_K_M.gguf, m-Q4_K.gguf"),
        ({"a-Q8_0.gguf": b"a", "b-Q8_0.gguf": b"b"}, "hf:org/model:Q8_0", "several files fit"),
        ({"m-00001-of-00002.gguf": b"a"}, "hf:org/model", "m-00002-of-00002.gguf is missing"),
        (NEEDED, "hf:org/model:Q8_0", "has no GGUF file"),
        (UNNEEDED, "hf:org/model", "has no model.safetensors and no GGUF file"),
        ({WEIGHTS: b"w", "config.json": b"{}"}, "hf:org/model", "tokenizer.json is missing"),
        ({"../../m.gguf": b"m"}, "hf:org/model", "a file outside itself"),
        (NEEDED, "hf:org/other", "hf:org/other: not found"),
        (NEEDED, "org/model:Q8_0", "write hf:org/model:Q8_0"),
        (NEEDED, "https://huggingface.co/org/model", "write hf:org/model"),
        (NEEDED, "hf:model", "not of the form hf:ORG/NAME"),
        (NEEDED, "hf:../model", "not of the form"),
        (NEEDED, "hf:org/model?x=1", "not of the form"),
    ],
)
def test_names_what_is_wrong(hub, client, files, model, cause):
    hub.files = files
    assert cause in client.failure(model)


def test_resumes_within_a_run_and_across_runs(hub, client):
    hub.cuts, hub.store_status = [1000, 2000], 403
    assert "HTTP 403" in client.failure()
    assert "the cache cannot serve it" in client.failure(HF_HUB_OFFLINE="1")
    hub.store_status = None
    assert contents(client.resolve()) == NEEDED
    assert starts_of_weights(hub) == [0, 1000, 3000]


def test_starts_over_where_ranges_are_ignored(hub, client):
    leave_partial(client, NEEDED[WEIGHTS][:1000])
    hub.honours_ranges = False
    assert contents(client.resolve()) == NEEDED


@pytest.mark.parametrize("partial", [b"damaged", NEEDED[WEIGHTS] + b"!"], ids=["short", "long"])
def test_replaces_a_damaged_partial_download(client, partial):
    leave_partial(client, partial)
    assert contents(client.resolve()) == NEEDED


def test_replaces_a_truncated_blob(client):
    os.truncate(client.resolve() / WEIGHTS, 10)
    assert contents(client.resolve()) == NEEDED


@pytest.mark.parametrize(
    ("path", "served", "status", "cause"),
    [
        (WEIGHTS, NEEDED[WEIGHTS][::-1], 1, "does not match its digest"),
        ("config.json", NEEDED["config.json"].upper(), 1, "does not match its digest"),
        ("config.json", NEEDED["config.json"] + b" ", 78, "sent more than 23 bytes"),
    ],
    ids=["large", "small", "too long"],
)
def test_keeps_wrong_bytes_out_of_the_cache(hub, client, path, served, status, cause):
    hub.served[path] = served
    assert cause in client.failure(status=status)
    assert not (client.blobs / digest(path, NEEDED[path])).exists()
    hub.served.clear()
    assert contents(client.resolve()) == NEEDED


def test_a_full_disk_is_named_and_not_tried_again(hub, client):
    client.blobs.mkdir(parents=True)
    (client.blobs / f"{digest(WEIGHTS, NEEDED[WEIGHTS])}.incomplete").symlink_to("/dev/full")
    assert f"{client.cache}: cannot write: No space left" in client.failure()
    assert starts_of_weights(hub) == [0]


def test_gives_up_on_a_failing_store(hub, client):
    hub.store_status = 503
    assert "HTTP 503" in client.failure(status=1)


def test_works_offline_once_cached(hub, client):
    assert "HF_HUB_OFFLINE" in client.failure(HF_HUB_OFFLINE="true")
    assert hub.authorizations["hub"] == set()
    folder = client.resolve()
    hub.close()
    assert client.resolve() == folder
    assert "using the cached copy" in client.log
    shutil.rmtree(client.cache)
    assert f"no answer from {hub.url()}" in client.failure(status=1)


def test_an_update_takes_effect_only_when_it_is_whole(hub, client):
    old = client.resolve()
    hub.files[WEIGHTS], hub.store_status = b"newer", 404
    assert client.resolve() == old
    assert (client.blobs.parent / "refs/main").read_text() == old.name

    hub.store_status = None
    hub.downloads.clear()
    new = client.resolve()
    assert contents(new) == NEEDED | {WEIGHTS: b"newer"}
    assert hub.downloads == [(WEIGHTS, 0)]
    assert client.resolve(HF_HUB_OFFLINE="1") == new


@pytest.mark.parametrize(
    ("offered", "options", "taken"),
    [
        (["mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"], [], ["mmproj-F16.gguf"]),
        (["m.mmproj-Q8_0.gguf"], [], ["m.mmproj-Q8_0.gguf"]),
        (["mmproj-a-f16.gguf", "mmproj-b-f16.gguf"], [], []),
        (["mmproj-F16.gguf"], ["--no-images"], []),
        (["mmproj-F16.gguf"], ["--mmproj", "own.gguf"], ["own.gguf"]),
    ],
)
def test_a_gguf_model_comes_with_its_tower(hub, client, tmp_path, offered, options, taken):
    tower = vision.write_mmproj(tmp_path / "tower.gguf", vision.Tower()).read_bytes()
    hub.files = {"m.gguf": b"m"} | dict.fromkeys(offered, tower)
    for offline in ("0", "1"):
        model = client.resolve(f"hf:{REPOSITORY}", *options, HF_HUB_OFFLINE=offline)
        assert [path.name for path in client.towers] == taken
    assert set(contents(model.parent)) == {"m.gguf", *taken} - {"own.gguf"}


def test_finds_a_file_in_an_older_snapshot(hub, client):
    hub.files = dict(GGUF)
    old = client.resolve("hf:org/model:F16")
    hub.files["README.md"] = b"newer"
    client.resolve("hf:org/model:BF16")
    assert client.resolve("hf:org/model:F16", HF_HUB_OFFLINE="1") == old


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, client, source):
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in client.failure()
    assert "your token is valid" in client.failure(HF_TOKEN="hf_wrong")
    assert "one Hugging Face token" in client.failure(HF_TOKEN="hf_secret\r\nX-More: 1")

    (client.home / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n" if source == "file" else b"x")
    client.resolve(HF_TOKEN="hf_secret" if source == "variable" else "")
    assert hub.authorizations["store"] == {None}
    assert "hf_secret" not in client.log


def test_huggingface_hub_reads_our_cache(hub, client):
    folder = client.resolve()
    found = hf_hub_download(REPOSITORY, WEIGHTS, cache_dir=client.cache, local_files_only=True)
    assert Path(found) == folder / WEIGHTS
    scan = scan_cache_dir(client.cache)
    assert scan.warnings == []
    assert [(set(repo.refs), repo.nb_files) for repo in scan.repos] == [({"main"}, len(NEEDED))]


def test_we_read_the_cache_of_huggingface_hub(hub, client):
    for path in NEEDED:
        hf_hub_download(REPOSITORY, path, cache_dir=client.cache, endpoint=hub.url(), token=False)
    hub.downloads.clear()
    assert contents(client.resolve(HF_HUB_OFFLINE="1")) == NEEDED
    assert contents(client.resolve()) == NEEDED
    assert hub.downloads == []


def test_waits_for_whoever_holds_the_lock(hub, client):
    name = digest(WEIGHTS, NEEDED[WEIGHTS])
    lock = client.cache / f".locks/models--org--model/{name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = client.start()
        assert any("waiting for another program" in line for line in process.stderr)
        (client.blobs / name).write_bytes(NEEDED[WEIGHTS])
    assert contents(Path(process.communicate(timeout=60)[0].strip())) == NEEDED
    assert starts_of_weights(hub) == []


def test_draws_a_bar_on_a_terminal_only(client):
    client.resolve()
    assert "%" not in client.log
    shutil.rmtree(client.cache)

    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        client.resolve(stderr=stderr)
        assert b"=] 100%" in shown.read(65536)
