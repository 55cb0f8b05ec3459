"""The two sides of a chaos run: users who note every answer, and a vandal.

A seed fixes what each of them chooses, though not how their deeds interleave.
"""

import os
import random
import re
import signal
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx

from support.servers import events_of, wait_for

CHILDREN = ["the gateway", "worker cpu", "worker cpu.2"]
LONGEST_TOKENS = 1000
CONVERSATIONS = 16
POOL_HEAD_BYTES = 16 << 10


def scores_of(choice):
    """For each token: its id, its logprob, and those of its best rivals."""
    scores = choice["logprobs"] or {}
    names = ("token_ids", "token_logprobs", "top_logprobs")
    return list(zip(*(scores.get(name, []) for name in names), strict=True))


@dataclass
class Attempt:
    fields: dict
    scores: list
    outcome: str  # for a whole reply, the tier that it resumed from

    def is_whole(self):
        return self.outcome not in ("cut off", "blamed")

    def compare(self, cold):
        expected = scores_of(cold.complete(**self.fields, cache_prompt=False)["choices"][0])
        assert len(expected) == self.fields["max_tokens"]
        assert self.scores == (expected if self.is_whole() else expected[: len(self.scores)])


class Users:
    """They grow, branch and repeat conversations, and ask again when a reply breaks off."""

    def __init__(self, service, seed):
        self.service, self.seed = service, seed
        self.preamble = random.Random(seed).choices(range(256), k=200)
        self.conversations = [self.preamble] * CONVERSATIONS
        self.attempts = []
        self.leaving = threading.Event()

    def tally(self):
        return Counter(attempt.outcome for attempt in self.attempts)

    def next_prompt(self, chance, earlier):
        fresh = chance.choices(range(256), k=chance.randint(1, 200))
        if len(earlier) > LONGEST_TOKENS:
            return self.preamble + fresh
        branch = earlier[: chance.randint(len(earlier) // 2, len(earlier))] + fresh
        return chance.choices([earlier + fresh, branch, earlier], [6, 2, 1])[0]

    def listen(self, fields, scores):
        """Appends what arrives, and returns the outcome."""
        streamed = fields | {"stream": True, "stream_options": {"include_usage": True}}
        with self.service.http.stream("POST", "/v1/completions", json=streamed) as response:
            events = events_of(response) if response.is_success else [response.read()]
            for event in events:
                if not response.is_success or "error" in event:
                    assert "three workers died" in str(event), event
                    return "blamed"  # for deaths that it happened to be present at
                for choice in event["choices"]:
                    scores += scores_of(choice)
                if event.get("usage"):
                    assert event["cache"]["exact"]
                    return event["cache"]["tier"] or "none"
        raise AssertionError("a stream ended without its usage")

    def ask(self, fields):
        """Returns the reply's tokens."""
        while True:
            scores = []
            try:
                outcome = self.listen(fields, scores)
            except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
                outcome = "cut off"  # by a gateway's death
            attempt = Attempt(fields, scores, outcome)
            self.attempts.append(attempt)
            if attempt.is_whole():
                return [token for token, _, _ in scores]

    def converse(self, number):
        chance = random.Random(f"{self.seed} user {number}")
        while not self.leaving.is_set():
            # Some are busy, and others lie long enough to leave the pool.
            index = min(chance.randrange(CONVERSATIONS), chance.randrange(CONVERSATIONS))
            prompt = self.next_prompt(chance, self.conversations[index])
            fields = {"prompt": prompt, "max_tokens": chance.randint(1, 60), "logprobs": 3}
            fields |= {"seed": chance.getrandbits(31), "ignore_eos": True}
            self.conversations[index] = prompt + self.ask(fields)


def sizes_under(directory):
    """By path. All are listed before any is measured, so those that remain existed together."""
    paths = [
        os.path.join(folder, name) for folder, _, names in os.walk(directory) for name in names
    ]
    sizes = {}
    for path in sorted(paths):
        with suppress(FileNotFoundError):
            sizes[path] = os.path.getsize(path)
    return sizes


class Vandal:
    """Harms only the service's own children and files."""

    def __init__(self, service, places, seed):
        self.service, self.places = service, places
        self.chance = random.Random(f"{seed} vandal")
        self.starts = dict.fromkeys(CHILDREN, 1)
        self.deeds = Counter()

    def pid_of(self, child):
        pattern = rf"started {re.escape(child)} as process (\d+)\n"

        def started():
            pids = re.findall(pattern, self.service.log())
            assert len(pids) <= self.starts[child], f"{child} died by itself"
            return pids[self.starts[child] - 1 :]

        return int(wait_for(started, child)[0])

    def kill(self, child):
        os.kill(self.pid_of(child), signal.SIGKILL)
        self.starts[child] += 1
        self.deeds["kills"] += 1

    def flip(self, path, within_bytes):
        with open(path, "r+b", buffering=0) as file:
            offset = self.chance.randrange(within_bytes)
            for byte in os.pread(file.fileno(), 1, offset):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << self.chance.randrange(8)]), offset)

    def flip_pool(self):
        """Half of the flips go to its head, which is small but has the most to go wrong."""
        for path, size in sizes_under(self.places.pool_dir).items():
            if size > 0:
                self.flip(path, self.chance.choice([size, min(size, POOL_HEAD_BYTES)]))
                self.deeds["flips in the pool"] += 1

    def truncate_pool(self):
        for path, size in sizes_under(self.places.pool_dir).items():
            os.truncate(path, self.chance.randint(0, size))
            self.deeds["truncations of the pool"] += 1

    def damage_disk(self):
        files = [item for item in sizes_under(self.places.cache_dir).items() if item[1] > 0]
        with suppress(FileNotFoundError):
            for path, size in self.chance.sample(files, min(len(files), 1)):
                if self.chance.random() < 0.5:
                    self.flip(path, size)
                    self.deeds["flips on disk"] += 1
                else:
                    os.truncate(path, self.chance.randrange(size))
                    self.deeds["truncations on disk"] += 1

    def strike(self):
        for _ in range(2):
            self.flip_pool()
            self.damage_disk()
        if self.deeds["kills"] % 6 == 3:
            self.truncate_pool()
        self.kill(self.chance.choice(CHILDREN))
