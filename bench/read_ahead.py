"""What the cache costs those who do not gain from it: checkpoints, and waiting for read-ahead.

Each round times the same work with the cache on and off, in alternating order. Exits with 1 if
checkpoints add 2% or more, or if read-ahead delays another request by more than 100 ms.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

from harness import Gateway, fresh_tokens, only, parser_for, prepare, serve, spread, wait_until_idle

MAX_CHECKPOINT_PERCENT = 2
MAX_DELAY_MS = 100
DIGITS = "0123456789"


def text(length: int) -> str:
    return "".join(random.choices(DIGITS, k=length))


def time_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def prefill(gateway: Gateway, cached: bool) -> None:
    """Four messages and 1,024 tokens, with every kind of checkpoint that such a prompt gets."""
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": text(248)} for role in roles]
    gateway.chat(messages, max_tokens=0, cache_prompt=cached)


def decode(gateway: Gateway, cached: bool) -> None:
    """As in source code, about every tenth token starts a run of whitespace."""
    fields = only(*DIGITS[:9], "\t") | {"seed": 1}
    gateway.complete(prompt=fresh_tokens(1), max_tokens=130, cache_prompt=cached, **fields)


def checkpoint_percent(gateway: Gateway, work: Callable[[Gateway, bool], None]) -> float:
    def timed(cached: bool) -> float:
        wait_until_idle(gateway)
        time.sleep(0.3)
        return time_ms(lambda: work(gateway, cached))

    first, second, third, fourth = map(timed, (True, False, False, True))
    return 100 * ((first + fourth) / (second + third) - 1)


def delay_ms(gateway: Gateway) -> float:
    """The template drops the first reply's reasoning, so read-ahead has 1,000 tokens to read."""

    def ask() -> object:
        return gateway.complete(prompt=fresh_tokens(1), max_tokens=1, cache_prompt=False)

    wait_until_idle(gateway)
    alone = time_ms(ask)
    messages = [
        {"role": "user", "content": text(10)},
        {"role": "assistant", "content": text(1000), "reasoning_content": "1"},
        {"role": "tool", "content": "1"},
    ]
    gateway.chat(messages, max_tokens=1)
    time.sleep(random.uniform(0.3, 0.9))
    assert gateway.metric("background_requests") > 0, "read-ahead ended too soon"
    return time_ms(ask) - alone


def main() -> int:
    options = parser_for(__doc__).parse_args()
    met = []
    with serve(options.model, *prepare(options)) as gateway:
        for work in (prefill, decode):
            work(gateway, False)
            percents = [checkpoint_percent(gateway, work) for _ in range(options.rounds)]
            print(f"checkpoints add to {work.__name__}, %: {spread(percents)}", flush=True)
            met.append(statistics.median(percents) < MAX_CHECKPOINT_PERCENT)
        delays = [delay_ms(gateway) for _ in range(options.rounds)]
        print(f"read-ahead delays another request by, ms: {spread(delays)}")
    return 0 if all(met) and max(delays) <= MAX_DELAY_MS else 1


if __name__ == "__main__":
    sys.exit(main())
