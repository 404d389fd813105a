"""TensorBoard, Chromium and a schema validator, for tests/cli/watching.rs. A job works here and prints JSON."""

import json
import os
import pty
import shutil
import sys
from pathlib import Path

from PIL import Image


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("out/run/tensorboard", {"images": 0}).Reload()
    for image in events.Images("eval/pictures"):
        assert image.encoded_image_string == Path(f"out/run/eval/{image.step:07}/pictures.png").read_bytes()
    scalars = {tag: [[it.step, it.value] for it in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return scalars | {"pictures": [image.step for image in events.Images("eval/pictures")]}


def schema(*files):
    import jsonschema
    import yaml

    validator = jsonschema.Draft7Validator(json.loads(Path("schema.json").read_text()))
    validator.check_schema(validator.schema)
    return {
        file: [error.message for error in validator.iter_errors(yaml.safe_load(Path(file).read_text()))]
        for file in files
    }


def terminal(*command):
    """What a command shows on one."""
    shown = []

    def read(descriptor):
        shown.append(os.read(descriptor, 4096))
        return shown[-1] and b" "

    os.environ |= {"TERM": "xterm", "COLUMNS": "120"}
    pty.spawn(["sh", "-c", 'stty cols 120 rows 40; exec "$@"', "sh", *command], read)
    return b"".join(shown).decode()


def browse(url, act):
    """Fails if the page logs an error, opens a dialog or asks anyone else for anything."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(os.environ["NWM_TEST_BROWSER"]))
        page, faults = browser.new_page(viewport={"width": 1440, "height": 900}), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "console",
            lambda line: line.type == "error" and "status of 400" not in line.text and faults.append(line.text),
        )
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url)
        result = act(page)
        assert not faults, faults
        page.screenshot(path="screenshot.png", full_page=True)
        return result


def report(file):
    def read(page):
        return {
            "title": page.inner_text("h1"),
            "charts": page.locator(".chart figcaption").all_inner_texts(),
            "lines": page.locator(".chart").first.locator("svg[role=img] polyline").count(),
            "pictures": page.evaluate(
                "[...document.images].filter(it => it.naturalWidth).map(it => it.src.slice(11, 14))"
            ),
        }

    return browse(Path(file).resolve().as_uri(), read)


def drive(url, picture):
    from playwright.sync_api import expect

    def act(page):
        def step(number):
            expect(page.locator("#status")).to_contain_text(f"step {number}:", timeout=60_000)
            return page.get_attribute("#view", "src")

        start = step(0)
        for key in ("ArrowUp", "ArrowLeft"):
            page.keyboard.press(key)
        second = step(2)
        page.keyboard.press("ArrowUp")
        assert len({start, second, step(3)}) == 3
        page.click("#undo")
        assert step(2) == second
        with page.expect_download() as download:
            page.click("#save")
        assert Image.open(download.value.path()).n_frames == 3

        page.set_input_files("#upload", "config.yaml")
        expect(page.locator("#error")).to_contain_text("neither a JPEG nor a PNG")
        page.set_input_files("#upload", picture)
        assert step(0) != start
        for key in ["ArrowUp"] * 3 + ["ArrowLeft"] * 3 + ["ArrowUp"] * 3:
            page.keyboard.press(key)
        step(9)
        path = [[float(it) for it in point.split(",")] for point in page.get_attribute("#path", "points").split()]
        return {"title": page.inner_text("h1"), "path": path, "starts": page.locator("#starts img").count()}

    return browse(url, act)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
