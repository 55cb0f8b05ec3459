"""Has a short chat with SmolLM2 on the web page, and saves a picture of it."""

import argparse
import io
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image
from playwright.sync_api import expect

from support.browser import Tab, chromium, open_tab
from support.servers import serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TIERS = ("--device-cache", "256M", "--pool-size", "256M", "--disk-size", "1G", "--disk-idle", "2s")


def converse(tab: Tab) -> None:
    tab.configure(temperature=0, maxTokens=150)
    tab.press("Try a long prompt")
    tab.wait_for_reply()
    tab.ask("What powers many lighthouses today?")
    expect(tab.page.locator("#tree .disk").first).to_be_visible()
    tab.edit(tab.questions.last, "What is a stepped lens made of?")
    tab.wait_for_reply()
    expect(tab.page.locator("#requests .why")).to_have_count(3)
    expect(tab.page.locator("#requests .state")).to_have_count(0)
    expect(tab.page.locator("#workers")).not_to_contain_text("read ahead")
    tab.page.mouse.move(0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    arguments = parser.parse_args()

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with (
        serve(folder, "--model-name", MODEL.split("/")[1], *TIERS) as gateway,
        chromium() as browser,
        open_tab(browser, gateway) as tab,
    ):
        converse(tab)
        picture = Image.open(io.BytesIO(tab.page.screenshot()))
    picture.convert("RGB").quantize(dither=Image.Dither.NONE).save(arguments.picture, optimize=True)


if __name__ == "__main__":
    main()
