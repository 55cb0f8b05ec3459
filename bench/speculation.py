"""Times replies with drafts beside replies without, in alternating rounds.

A real model copies a passage, and writes freely at temperature 1. Then random weights of a hybrid's
shape write what nothing can predict. Exits with 1 if a reply differs, if copying gains less than
1.5 times, or if either of the others loses 3% or more.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Gateway, parser_for, prepare, serve, spread

PASSAGE = (
    "The ferry left the harbour a little after six, while the lamps along the quay were still "
    "burning. It carried forty sacks of barley, a crate of glass for the new school, and eleven "
    "passengers, most of whom had made the crossing so often that they no longer looked at the "
    "water. The mate went round with tea. By the time the island came into sight the wind had "
    "turned to the north, and the captain, who trusted neither the forecast nor his nephew, "
    "decided to land at the old pier behind the headland instead of the one in the village."
)


@dataclass(frozen=True)
class Task:
    name: str
    least_ratio: float
    question: str
    temperature: float


COPYING = Task("copying", 1.5, f"Repeat this text word for word:\n\n{PASSAGE}", 0)
WRITING = Task("writing", 0.97, "Tell me a story about a lighthouse.", 1)
NOISE = Task("random hybrid", 0.97, "Go on.", 1)
REPLY_TOKENS = 96


def time_reply(gateway: Gateway, task: Task, seed: int) -> tuple[float, str]:
    """Tokens a second from the first token on, and the text."""
    body: dict[str, Any] = {"messages": [{"role": "user", "content": task.question}], "seed": seed}
    body |= {"temperature": task.temperature, "top_k": 0, "top_p": 1}
    body |= {"max_tokens": REPLY_TOKENS, "ignore_eos": True}
    body["cache_prompt"] = False  # or one server would read ahead while the other is timed
    start, text = 0.0, ""
    with gateway.stream("/v1/chat/completions", **body) as events:
        for event in events:
            choices = [] if isinstance(event, str) else event["choices"]
            delta = choices[0]["delta"] if choices else {}
            text += delta.get("content") or delta.get("reasoning_content") or ""
            if text and not start:
                start = time.perf_counter()
    return (REPLY_TOKENS - 1) / (time.perf_counter() - start), text


def count_drafts(gateway: Gateway) -> tuple[float, float]:
    return gateway.metric("drafted_tokens_total"), gateway.metric("accepted_draft_tokens_total")


def compare(servers: list[Gateway], task: Task, rounds: int) -> bool:
    plain, drafting = servers
    drafted_before, accepted_before = count_drafts(drafting)
    speeds, ratios, same = [], [], True
    for seed in range(rounds):
        turns = servers if seed % 2 else servers[::-1]
        timed = {id(gateway): time_reply(gateway, task, seed) for gateway in turns}
        (speed, text), (drafted_speed, drafted_text) = timed[id(plain)], timed[id(drafting)]
        speeds.append(speed)
        ratios.append(drafted_speed / speed)
        same &= text == drafted_text
    drafted, accepted = count_drafts(drafting)
    print(
        f"{task.name}: {spread(speeds)} tokens/s without drafts, {spread(ratios, 2)} times that "
        f"with; {accepted - accepted_before:.0f} of {drafted - drafted_before:.0f} drafts kept in "
        f"{rounds * REPLY_TOKENS} tokens; the replies {'are equal' if same else 'DIFFER'}",
        flush=True,
    )
    return same and statistics.median(ratios) >= task.least_ratio


@contextmanager
def serve_both(model: Path, options: list[str]) -> Iterator[list[Gateway]]:
    """Without drafts, and with the default."""
    options = [*options, "--device-cache", "256M", "--pool-size", "0", "--disk-size", "0"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(serve(model, *options, *own)) for own in (["--speculate", "0"], [])
        ]


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--real-model", type=Path, required=True, help="such as SmolLM2-360M-Instruct"
    )
    options = parser.parse_args()
    worker_options = prepare(options)
    with serve_both(options.real_model, worker_options) as servers:
        met = [compare(servers, task, options.rounds) for task in (COPYING, WRITING)]
    with serve_both(options.model, worker_options) as servers:
        met.append(compare(servers, NOISE, options.rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
