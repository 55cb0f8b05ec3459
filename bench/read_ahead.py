"""How long read-ahead keeps another request waiting. Exits with 1 if that is ever over 100 ms."""

import random
import sys
import time

from harness import Gateway, fresh_tokens, parser_for, prepare, serve, spread, wait_until_idle

MAX_DELAY_MS = 100


def time_request_ms(gateway: Gateway) -> float:
    start = time.perf_counter()
    gateway.complete(prompt=fresh_tokens(1), max_tokens=1, cache_prompt=False)
    return 1000 * (time.perf_counter() - start)


def delay_ms(gateway: Gateway) -> float:
    """The template drops the first reply's reasoning, so there are 1,000 tokens to read ahead."""
    wait_until_idle(gateway)
    alone_ms = min(time_request_ms(gateway) for _ in range(3))
    messages = [
        {"role": "user", "content": random.randbytes(8).hex()},
        {"role": "assistant", "content": "1" * 1000, "reasoning_content": "1"},
        {"role": "tool", "content": "1"},
    ]
    gateway.chat(messages, max_tokens=1)
    before = gateway.metric("read_ahead_tokens_total")
    time.sleep(random.uniform(0.2, 1))
    delayed_ms = time_request_ms(gateway)
    interrupted_at = gateway.metric("read_ahead_tokens_total") - before
    wait_until_idle(gateway)
    if not interrupted_at < 1000 <= gateway.metric("read_ahead_tokens_total") - before:
        raise SystemExit("the request did not meet any read-ahead")
    return delayed_ms - alone_ms


def main() -> int:
    options = parser_for(__doc__).parse_args()
    with serve(options.model, *prepare(options)) as gateway:
        delays = [delay_ms(gateway) for _ in range(options.rounds)]
    print(f"read-ahead delays another request by, ms: {spread(delays)}")
    return 0 if max(delays) <= MAX_DELAY_MS else 1


if __name__ == "__main__":
    sys.exit(main())
