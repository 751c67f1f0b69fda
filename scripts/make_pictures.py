"""Takes the manual's screenshots in a real JupyterLab. Run it with `make pictures`.

It needs Chromium, downloads the published SD VAE, and takes a few minutes on a CPU.
"""

import os
import sys
import tempfile
from pathlib import Path

from helpers import browser_page, jupyter_lab, open_and_run, write_notebook
from playwright.sync_api import Locator, Page, expect

_TIMEOUT_MS = 600_000
_CELLS = {
    "lab": "labkit.Lab(labkit.suites.decode())",
    "tiles": 'labkit.Lab.tiles(checkpoint="stabilityai/sd-vae-ft-mse")',
    "step": """layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(4, 128, 256)
optimizer = torch.optim.AdamW(model.parameters())

def step():
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

labkit.profile(step)""",
}


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LABKIT_STORE"] = f"{scratch}/results.sqlite"
        (notebooks := Path(scratch, "labkit-notebooks")).mkdir()
        write_notebook(notebooks / "pictures.ipynb", "import labkit, torch", *_CELLS.values())
        with jupyter_lab(Path(scratch)) as (address, token), browser_page() as page:
            page.set_viewport_size({"width": 1560, "height": 4000})
            page.set_default_timeout(_TIMEOUT_MS)
            expect.set_options(timeout=_TIMEOUT_MS)
            open_and_run(page, address, token, "pictures.ipynb")
            _take_all(page, folder)


def _take_all(page: Page, folder: Path) -> None:
    lab, step = page.locator(".widget-vbox.lk").first, page.locator(".jp-CodeCell").nth(3)

    def take(name: str, part: Locator) -> None:
        page.mouse.move(0, 0)
        page.wait_for_timeout(1500)  # for the last drawing, which nothing announces
        part.screenshot(path=folder / f"{name}.png")

    views = step.frame_locator("iframe")
    for view in ("Timeline", "Memory"):
        views.get_by_role("button", name=view).click()
        take(view.lower(), views.locator("body"))
    take("tiles", page.locator(".lk-pictures"))

    lab.get_by_role("button", name="Run all").click()
    expect(lab).to_contain_text("Finished 3 of 3")
    lab.get_by_role("button", name="Rerun").first.click()
    expect(lab).to_contain_text("Finished 1 of 1")
    take("lab", lab)
    lab.get_by_role("button", name="Profile").first.click()
    flame = lab.frame_locator("iframe.lk-flame")
    flame.get_by_role("button", name="diffusers → labkit").click()
    take("flame", lab.locator("iframe.lk-flame"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
