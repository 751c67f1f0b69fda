"""Real JupyterLab, started by `labkit lab` and driven in Chromium."""

import urllib.error
import urllib.request

import pytest
from helpers import ROOT, jupyter_lab, open_and_run, result, run_all_cells, type_into

import labkit


def test_clicking_through_the_matmul_notebook(tmp_path, page):
    from playwright.sync_api import expect

    edited = tmp_path / "labkit-notebooks" / "matmul.ipynb"
    edited.parent.mkdir()
    source = (ROOT / "notebooks/matmul.ipynb").read_text()
    edited.write_text(source.replace("quick = False", "quick = True").replace("= 5 ", "= 2 "))
    store = labkit.Store()
    first, second = labkit.suites.matmul(quick=True).run(store=store)["case"].unique()

    with jupyter_lab(tmp_path) as (address, token):
        assert "quick = True" in edited.read_text() and edited.with_name("decode.ipynb").exists()
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{address}/api/contents")

        open_and_run(page, address, token, "matmul.ipynb")
        live, recorded = (page.locator(".widget-vbox.lk").nth(index) for index in (0, 1))
        expect(recorded).to_contain_text("Recorded")
        assert recorded.get_by_role("button", name="Rerun").count() == 0
        before = store.results()
        assert len(before) == 4  # running the cells recorded nothing

        live.get_by_role("button", name="Rerun").nth(1).click()
        expect(live).to_contain_text("Finished 1 of 1")
        added = store.results().iloc[len(before) :]
        assert list(added["case"]) == [second] * 2 and list(added["variant"]) == [
            "matmul",
            "linear",
        ]
        rows = live.locator(".widget-hbox.lk-row")
        expect(rows.nth(1)).to_contain_text("earlier")
        expect(rows.nth(0)).not_to_contain_text("earlier")

        live.get_by_role("button", name="16×512×16").click()
        expect(live.locator(".lk-title")).to_contain_text("16×512×16")
        samples = int(before[before["case"] == first]["n"].sum())
        expect(live.locator(".scatterlayer .point")).to_have_count(samples)
        expect(live.locator(".scatterlayer .js-line")).to_have_count(2)  # the clock traces

        live.get_by_role("button", name="Profile").first.click()
        flame = live.frame_locator("iframe.lk-flame")
        flame.locator(".frame", has_text="aten::matmul").click()
        expect(flame.get_by_role("button", name="Reset zoom")).to_be_enabled()
        type_into(flame.get_by_role("searchbox"), "aten::mm")
        expect(flame.locator(".frame.match")).to_have_count(1)
        flame.get_by_role("button", name="matmul → linear").click()
        expect(flame.locator("thead")).to_contain_text("change in self")
        assert list(store.profiles()["result"]) == list(before["id"][:2])

        for typed, shown in [
            ("<b>8x8", "cannot read '<b>8x8'"),
            ("dtype=fp99", "not 'fp99'"),
            ("batch=4", "a case has no 'batch'; it has m, k, n, dtype"),
            ("m=-5", "m must be a whole number from 1 up, not -5"),
            ("m=0", "m must be a whole number from 1 up, not 0"),
        ]:
            type_into(live.get_by_placeholder("m×k×n"), typed)
            live.get_by_role("button", name="Add shape").click()
            expect(live.locator(".lk-refusal")).to_contain_text(shown)
        assert rows.count() == 2 and len(store.results()) == 6
    assert not page.blocked


def test_from_the_start_to_an_edited_variant_and_its_history(tmp_path, page):
    from playwright.sync_api import expect

    edited = tmp_path / "labkit-notebooks" / "template.ipynb"
    edited.parent.mkdir()
    source = (ROOT / "notebooks/template.ipynb").read_text()
    edited.write_text(source.replace("quick = False", "quick = True"))
    store = labkit.Store()
    store._append([result(1 + (day > 3) / 2, day, suite="rmsnorm") for day in range(8)])

    with jupyter_lab(tmp_path) as (address, token):
        page.goto(f"{address}/?token={token}")
        page.get_by_role("link", name="template").click()
        page.get_by_text("Is my own op faster?¶").wait_for(state="attached")
        run_all_cells(page)
        live, history = (page.locator(".widget-vbox.lk").nth(index) for index in (0, 1))
        expect(page.locator(".jp-OutputArea-output", has_text="first call")).to_contain_text("95%")
        history.get_by_role("button", name="commit").click()
        expect(history.locator(".xtitle")).to_contain_text("commit")
        expect(history.locator(".textpoint")).to_have_text("+50.0%")

        live.get_by_role("button", name="Rerun").first.click()
        expect(live).to_contain_text("Finished 1 of 1")
        page.locator(".cm-content", has_text="def mine").click()
        page.keyboard.press("Control+End")
        page.keyboard.type(" * 1")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".jp-Cell", has_text="def mine")).to_contain_text("[7]:")
        live.get_by_role("button", name="Rerun").first.click()
        expect(live).to_contain_text("code changed")
        hashes = store.results()[8:].groupby("variant")["code_hash"].nunique()
        assert dict(hashes) == {"plain": 1, "mine": 2}
    assert not page.blocked
