"""The dashboard page and the example notebook, in headless Chromium. Pictures go to tmp_path."""

import contextlib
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
from tests.support import (
    chunked,
    coarse_data,
    free_port,
    in_background,
    on_scheduler,
    running,
    wait_until,
)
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


@pytest.mark.usefixtures("choosing")
def test_the_page_with_many_fits(client, page, tmp_path):
    class UntilTold(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            time.sleep(0.05)
            return (tmp_path / "stop").exists()

    def start(function, **options):
        count = len(on_scheduler(client).get("leases", ()))
        options |= {"callbacks": [UntilTold()], "verbose_eval": False}
        fits.append(in_background(function, client, {"seed": 12345}, dtrain, 9999, **options))
        wait_until(lambda: len(on_scheduler(client).get("leases", ())) > count)

    dtrain, fits = dask_boost.DaskQuantileDMatrix(client, *map(chunked, coarse_data())), []
    dask_boost.train(client, {}, dtrain, 1)
    page.set_viewport_size({"width": 350, "height": 900})
    page.goto(client.dashboard_link.replace("status", "individual-xgboost"))
    cards = page.locator("section")
    try:
        start(dask_boost.cv)
        expect(cards.first).to_contain_text(re.compile("Boosting 3 folds.*means of 3 folds", re.S))
        expect(page.locator("#idle")).to_contain_text("Idle: 1 of 2 workers")
        for _ in range(3):
            dask_boost.train(client, {}, dtrain, 1)
        start(dask_boost.train, working_set=0.1)
        expect(cards.first).to_contain_text(re.compile("a sample of .*working set has", re.S))
        start(dask_boost.train, workers=2)
        expect(cards.nth(2)).to_contain_text(re.compile(r"Waiting.*2 workers, behind #\d+", re.S))
        page.screenshot(path=tmp_path / "many.png", full_page=True)
        assert page.evaluate(CUT_OFF) == []
    finally:
        (tmp_path / "stop").touch()
    for fit in fits:
        fit.result()
    expect(cards.locator("h3")).to_have_text([re.compile("Stopped early")] * 3)
    expect(page.locator("main")).not_to_contain_text("waiting")


@contextlib.contextmanager
def jupyterlab(folder):
    """Yield the address of a JupyterLab with the dark theme, which trusts no notebook yet."""

    def is_up():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab}/api")
        except OSError:
            return False

    settings = folder / ".home/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    lab = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--IdentityProvider.token=test", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    kinds = ("CONFIG", "DATA", "RUNTIME")
    home = {f"JUPYTER_{kind}_DIR": str(folder / ".home") for kind in kinds}
    variables = os.environ | home | {"DASK_BOOST__USE_ALL_WORKERS": "False"}
    with running(command, cwd=folder, env=variables) as server:
        try:
            wait_until(is_up, seconds=60)
            yield lab
        finally:
            server.terminate()  # Its kernel has a session of its own.
            server.wait()


def open_the_panel_beside_the_notebook(page):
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
    return page.frame_locator('iframe[src*="individual-xgboost"]')


@pytest.mark.timeout(400)
def test_the_notebook_in_jupyterlab_with_its_panel_and_opened_again(page, tmp_path):
    notebook = json.loads((EXAMPLES / "tour.ipynb").read_text())
    del notebook["cells"][-1]  # It ends the cluster.
    notebook["cells"].append(notebook["cells"][-1] | {"id": "refused", "source": REFUSED})
    (path := tmp_path / "tour.ipynb").write_text(json.dumps(notebook))
    stopped = re.compile(r"[1-9]\d*/500.*stopped\searly.*best\sis\sround")
    bar = page.locator(".boost-progress > div:visible", has_text="boosting").first
    with jupyterlab(tmp_path) as lab:
        page.goto(f"{lab}/lab/tree/tour.ipynb?token=test")
        expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        panel = open_the_panel_beside_the_notebook(page)
        expect(panel.locator("polyline").first).to_be_attached()
        expect(panel.locator("html")).to_have_css("background-color", "rgb(17, 17, 17)")
        page.locator(".jp-Cell", has=page.locator(".boost-progress")).first.evaluate(CENTRE)
        expect(bar).to_contain_text("valid-")
        page.screenshot(path=tmp_path / "running.png")
        expect(page.locator(".boost polyline")).to_have_count(4, timeout=200_000)
        expect(bar).to_contain_text(stopped)
        assert bar.evaluate(
            "line => line.scrollWidth <= line.clientWidth && line.clientWidth < 900"
        )
        page.locator(".boost h3", has_text="Report").evaluate(CENTRE)
        page.screenshot(path=tmp_path / "finished.png")
        expect(panel.locator("h3").first).to_contain_text("Does not fit")
        page.locator(".jp-Cell").last.evaluate(CENTRE)
        expect(error := page.locator(".jp-OutputArea-output").last).to_contain_text("would work")
        assert error.inner_text().count("line ") == 1

        page.locator(".jp-Cell").last.click(position={"x": 30, "y": 10})
        page.keyboard.press("Control+s")
        wait_until(lambda: "would work" in path.read_text())
        # Jupyter trusts only the very notebook that it has saved.
        saved = json.loads(path.read_text())
        saved["cells"] = [cell for cell in saved["cells"] if "boost-progress" in str(cell)]
        (tmp_path / "sent.ipynb").write_text(json.dumps(saved))
        page.goto(f"{lab}/doc/workspaces/other/tree/sent.ipynb")
        expect(bar).to_contain_text(stopped)
        expect(bar.locator("progress")).to_be_visible()
        page.screenshot(path=tmp_path / "reopened.png")
