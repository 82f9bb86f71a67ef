"""The dashboard page and the example notebook, in headless Chromium. Pictures go to tmp_path."""

import json
import os
import re
import shutil
import sys
import time
import urllib.request

import pytest
import xgboost
from playwright.sync_api import expect, sync_playwright

import dask_boost
from tests.client.display.test_pages import fetch
from tests.support import chunked, coarse_data, free_port, in_background, running, wait_until
from tests.test_examples import EXAMPLES

pytestmark = pytest.mark.faults
REFUSED = "dask_boost.train(client, {'max_depth': 20, 'num_parallel_tree': 10**7}, dtrain)"
CENTRE = "element => element.scrollIntoView({block: 'center'})"


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1640, "height": 900}, color_scheme="null")
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
        yield page


def test_the_dashboard_page_moves_and_runs_no_name(client, page, tmp_path):
    class UntilTold(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            time.sleep(0.1)
            return (tmp_path / "stop").exists()

    name = "<img src=x onerror=document.title='run'>"
    dtrain = dask_boost.DaskQuantileDMatrix(client, *map(chunked, coarse_data()), storage="disk")
    dask_boost.train(client, {}, dtrain, 1)
    wait_until(lambda: "XGBoost" in fetch(client, "individual-plots.json"))
    page.goto(client.dashboard_link)
    page.get_by_text("More...").hover()
    page.get_by_role("link", name="XGBoost").click()
    options = {"evals": [(dtrain, name)], "callbacks": [UntilTold()], "verbose_eval": False}
    fit, heading = (
        in_background(dask_boost.train, client, {}, dtrain, 999, **options),
        page.locator("h3").first,
    )
    try:
        expect(heading).to_contain_text("Boosting")
        expect(heading).not_to_have_text(heading.inner_text())
        expect(page.locator(".key").first).to_contain_text(name)
        page.screenshot(path=tmp_path / "dashboard.png")
    finally:
        (tmp_path / "stop").touch()
    fit.result()
    expect(heading).to_contain_text("Stopped early")
    assert page.title() == "Dask: XGBoost"


CUT_OFF = """() => [...document.querySelectorAll("main *")].filter(element => {
    const box = element.getBoundingClientRect();
    const frame = (element.closest("svg") ?? document.body).getBoundingClientRect();
    return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1);
}).map(element => element.outerHTML)"""


@pytest.mark.parametrize(("width", "scheme"), [(350, "dark"), (550, "light"), (800, "light")])
def test_the_page_beside_a_notebook(client, page, tmp_path, width, scheme):
    class UntilTold(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            time.sleep(0.1)
            return (tmp_path / "stop").exists()

    X, y = coarse_data()
    dtrain = dask_boost.DaskQuantileDMatrix(client, chunked(X), chunked(y * 2e6 + 1.26e7))
    dvalid = dask_boost.DaskQuantileDMatrix(client, chunked(X), chunked(y * 1.6e6))
    options = {"evals": [(dtrain, "train"), (dvalid, "valid")], "verbose_eval": False}
    dask_boost.plan(client, {"max_depth": 20, "num_parallel_tree": 9_999_999}, dtrain)
    dask_boost.train(client, {"eta": 0.4}, dtrain, 500, early_stopping_rounds=9, **options)
    page.set_viewport_size({"width": width, "height": 500})
    page.emulate_media(color_scheme=scheme)
    page.goto(client.dashboard_link.replace("status", "individual-xgboost"))
    fit = in_background(
        dask_boost.train, client, {}, dtrain, 999, callbacks=[UntilTold()], **options
    )
    try:
        expect(heading := page.locator("h3").first).to_contain_text("Boosting")
        expect(page.locator("section").first.locator("polyline")).to_have_count(2)
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert page.evaluate(CUT_OFF) == []
        expect(page.locator('[data-label="Memory"]').first).to_be_visible()
        page.evaluate("scrollTo(0, 300)")
        for _ in range(2):
            expect(heading).not_to_have_text(heading.inner_text())
        assert page.evaluate("scrollY") == 300
        background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        assert background == ("rgb(17, 17, 17)" if scheme == "dark" else "rgb(255, 255, 255)")
    finally:
        (tmp_path / "stop").touch()
    fit.result()


@pytest.mark.timeout(400)
def test_the_notebook_in_jupyterlab_with_its_panel(page, tmp_path):
    def is_up():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab}/api")
        except OSError:
            return False

    notebook = json.loads((EXAMPLES / "tour.ipynb").read_text())
    del notebook["cells"][-1]  # It ends the cluster.
    notebook["cells"].append(notebook["cells"][-1] | {"id": "refused", "source": REFUSED})
    settings = tmp_path / ".home/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    (tmp_path / "tour.ipynb").write_text(json.dumps(notebook))
    lab = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--IdentityProvider.token=test", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    home = {f"JUPYTER_{kind}_DIR": str(tmp_path / ".home") for kind in ("CONFIG", "RUNTIME")}
    with running(command, cwd=tmp_path, env=os.environ | home) as server:
        try:
            wait_until(is_up, seconds=60)
            page.goto(f"{lab}/lab/tree/tour.ipynb?token=test")
            expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
            page.get_by_role("menuitem", name="Run", exact=True).click()
            page.get_by_text("Run All Cells", exact=True).click()
            # Dask may first warn that another test has its usual port.
            link = page.locator(".jp-OutputArea-output", has_text="/status").first
            expect(link).to_be_visible()
            dashboard = re.search(r"http://[\d.:]+", link.inner_text())[0]
            page.locator('.lm-TabBar-tab[data-id="dask-dashboard-launcher"]').click()
            page.locator(".dask-URLInput input").fill(dashboard)
            page.keyboard.press("Enter")
            page.get_by_role("button", name="XGBoost").click()
            page.locator('.lm-TabBar-tab[data-id="dask-dashboard-launcher"]').click()
            page.get_by_role("button", name="No", exact=True).click()  # To Jupyter's news.
            page.get_by_role("tab", name="tour.ipynb").hover()
            page.mouse.down()
            page.mouse.move(300, 450, steps=20)
            page.mouse.move(120, 450, steps=20)
            page.mouse.up()
            panel = page.frame_locator('iframe[src*="individual-xgboost"]')
            expect(panel.locator("polyline").first).to_be_attached()
            expect(panel.locator("html")).to_have_css("background-color", "rgb(17, 17, 17)")
            (widget := page.locator(".jupyter-widgets", has_text="boosting").first).evaluate(CENTRE)
            expect(widget).to_contain_text("valid-")
            assert widget.locator(".progress").bounding_box()["width"] > 150
            page.screenshot(path=tmp_path / "running.png")
            expect(page.locator(".boost polyline")).to_have_count(4, timeout=200_000)
            expect(widget).to_contain_text(re.compile(r"\d/500.*stopped\searly.*best\sis\sround"))
            expect(page.locator(".jupyter-widgets .progress-bar-danger")).to_have_count(0)
            page.locator(".boost h3", has_text="Report").evaluate(CENTRE)
            page.screenshot(path=tmp_path / "finished.png")
            expect(panel.locator("h3").first).to_contain_text("Does not fit")
            page.locator(".jp-Cell").last.evaluate(CENTRE)
            expect(error := page.locator(".jp-OutputArea-output").last).to_contain_text(
                "would work"
            )
            assert error.inner_text().count("line ") == 1
        finally:
            page.screenshot(path=tmp_path / "last.png")
            server.terminate()  # Its kernel has a session of its own.
            server.wait()
