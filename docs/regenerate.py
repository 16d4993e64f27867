"""Rewrites the README's finding and the pictures of the report, from real runs.

Needs the `dev` extra, and `chromium` on PATH.
"""

import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

IMAGES = Path(__file__).resolve().with_name("images")
README = IMAGES.parents[1] / "README.md"
BLOCK = re.compile(r"(<!-- finding:.*?-->\n```text\n).*?(```)", re.DOTALL)


def finding(report: Path, script: str) -> str:
    command = [sys.executable, "-m", "gradlab", "check", "--html", str(report), script]
    done = subprocess.run(command, cwd=IMAGES, capture_output=True, encoding="utf-8")
    if done.returncode != 1 or not report.exists():
        sys.exit(f"expected a finding and a report, but got:\n{done.stderr}")
    return done.stderr.strip().partition("\n\n")[0]


def photograph(report: Path, chromium: str, first: str, last: str, name: str) -> None:
    """The page from the top of one element to the end of another."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1000, "height": 1000})
        page.goto(report.as_uri())
        start, end = (page.locator(selector).bounding_box() for selector in (first, last))
        top, bottom = max(0, start["y"] - 12), end["y"] + end["height"] + 12
        clip = {"x": 0, "y": top, "width": 1000, "height": bottom - top}
        picture = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    picture.quantize(256).save(IMAGES / name, optimize=True)


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        text = finding(report, "vae.py")
        photograph(report, chromium, "html", "#graph", "report.png")
        finding(report, "../../cases/bugs/label_leak/broken.py")
        photograph(report, chromium, "#sight", "#sight", "sight.png")
    readme = README.read_text(encoding="utf-8")
    README.write_text(BLOCK.sub(lambda m: f"{m[1]}{text}\n{m[2]}", readme), encoding="utf-8")


if __name__ == "__main__":
    main()
