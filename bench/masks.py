"""Runs bench/masks on a vocabulary of Qwen3.5's size, which it trains with Qwen3.5's splitting.

With a real model at hand, run bench/masks on that instead.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, trainers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support import models
from support.shapes import TINY

TOKENS = 248_077
BYTES_A_FOLDER = 12_000_000
BYTES_A_FILE = 40_000


def read_corpus(folders: list[Path]) -> Iterator[str]:
    """Takes the end of each file, which is where a message catalogue has its translations."""
    for folder in folders:
        paths = sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".mo", ".py"))
        random.Random(0).shuffle(paths)
        left = BYTES_A_FOLDER
        while paths and left > 0:
            data = paths.pop().read_bytes()
            data = data[len(data) // 2 :][-BYTES_A_FILE:]
            left -= len(data)
            yield data.decode(errors="ignore").replace("\0", "\n")


def write_model(path: Path, folders: list[Path]) -> None:
    """Its weights are too few for its vocabulary, and are never read."""
    tokenizer = Tokenizer.from_str(json.dumps(models.tokenizer_json() | {"added_tokens": []}))
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS - len(models.ADDED), initial_alphabet=models.LETTERS, show_progress=False
    )
    tokenizer.train_from_iterator(read_corpus(folders), trainer)
    tokenizer.add_special_tokens(models.CONTROL)
    tokenizer.add_tokens([text for text in models.ADDED if text not in models.CONTROL])
    models.write_folder(path, TINY)
    tokenizer.save(str(path / "tokenizer.json"))
    config = models.config_of(TINY) | {"eos_token_id": tokenizer.token_to_id("<|im_end|>")}
    (path / "config.json").write_text(json.dumps(config))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="meson's build directory")
    parser.add_argument("--model", type=Path, required=True, help="written if it does not exist")
    parser.add_argument("corpus", type=Path, nargs="*", help="folders of .h, .mo and .py files")
    options = parser.parse_args()
    if not options.model.exists():
        write_model(options.model, options.corpus)
    return subprocess.run([options.build / "bench/masks", options.model], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
