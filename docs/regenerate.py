"""Rewrites the README's finding and picture from a real run of docs/images/vae.py.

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


def finding(report: Path) -> str:
    command = [sys.executable, "-m", "gradlab", "check", "--html", str(report), "vae.py"]
    done = subprocess.run(command, cwd=IMAGES, capture_output=True, encoding="utf-8")
    if done.returncode != 1 or not report.exists():
        sys.exit(f"expected a finding and a report, but got:\n{done.stderr}")
    return done.stderr.strip().partition("\n\n")[0]


def picture(report: Path, chromium: str) -> Image.Image:
    """The page from its top to the end of the graph."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1000, "height": 1000})
        page.goto(report.as_uri())
        bottom = page.evaluate("document.getElementById('graph').getBoundingClientRect().bottom")
        clip = {"x": 0, "y": 0, "width": 1000, "height": bottom + 12}
        return Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        text = finding(report)
        picture(report, chromium).quantize(256).save(IMAGES / "report.png", optimize=True)
    readme = README.read_text(encoding="utf-8")
    README.write_text(BLOCK.sub(lambda m: f"{m[1]}{text}\n{m[2]}", readme), encoding="utf-8")


if __name__ == "__main__":
    main()
