"""The notebooks in JupyterLab, driven by headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from mhui_study.config.project import initialize_project

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
TIMEOUT_SECONDS = 240
TUTORIAL_3 = "notebooks/tutorials/3_read_a_detector.ipynb"

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason=f"none of {BROWSERS} is on the PATH"),
    pytest.mark.xdist_group("jupyterlab"),
]


def wait_until(get_value):
    """Return the first truthy result of `get_value`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"timeout after {TIMEOUT_SECONDS} s"
        time.sleep(0.1)
    return value


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    initialize_project(directory := tmp_path_factory.mktemp("lab") / "my course")
    return directory


@contextmanager
def start_server(project_directory, home_directory):
    """Yield the server's URL and token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home_directory / name) for name in variables}
    environment |= {"JUPYTER_TOKEN": (token := secrets.token_hex()), "OMP_NUM_THREADS": "1"}
    options = ["--ip=127.0.0.1", f"--port={port}", "--no-browser", "--allow-root"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--notebook-dir=.", "notebooks/0_start.ipynb"]

    def read_url():
        """The server takes another port if `port` was claimed in the meantime."""
        assert server.poll() is None
        texts = (p.read_text() for p in home_directory.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json"))
        return next((json.loads(text)["url"] for text in texts if text.endswith("}")), None)

    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=project_directory, env=environment) as server:
        try:
            yield wait_until(read_url), token
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def open_notebook(project_directory):
    """Return a function that opens a notebook, by its path in the project, in a new workspace."""
    with (
        start_server(project_directory, project_directory.parent) as (url, token),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        # Tall, because JupyterLab renders only the visible cells.
        page = browser.new_page(viewport={"width": 1400, "height": 3600})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

        def open_path(path):
            page.goto(f"{url}lab/workspaces/{secrets.token_hex(4)}/tree/{path}?token={token}")
            return page

        yield open_path
        browser.close()


def get_notebook(page):
    return page.locator(".jp-NotebookPanel")


def run_all_cells(page, notebook=None):
    idle_indicator = ".jp-Notebook-ExecutionIndicator[data-status=idle]"
    expect((notebook or get_notebook(page)).locator(idle_indicator)).to_be_attached()
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def wait_for_slider(notebook):
    """Return the slider and the figure, once the cells have run without an error."""
    slider = notebook.get_by_role("slider")
    errors = notebook.locator("[data-mime-type='application/vnd.jupyter.stderr']")
    expect(slider.or_(errors).first).to_be_visible()
    assert errors.all_inner_texts() == []
    expect(figure := notebook.locator(".jp-RenderedImage img")).to_be_visible()
    return slider, figure


def assert_slider_redraws(slider, figure):
    initial_source = figure.get_attribute("src")
    slider.press("ArrowRight")
    expect(figure).not_to_have_attribute("src", initial_source)
    slider.press("ArrowLeft")
    expect(figure).to_have_attribute("src", initial_source)


def test_start_page_links_to_a_report(open_notebook, project_directory):
    (run_directory := project_directory / "results/quick/v1").mkdir(parents=True)
    (run_directory / "report.html").write_text("<h1>Stored report</h1>")
    run_all_cells(page := open_notebook("notebooks/0_start.ipynb"))
    page.get_by_role("link", name="quick/v1").click()
    expect(page.frame_locator(".jp-HTMLViewer iframe").get_by_text("Stored report")).to_be_visible()


def test_saved_tutorial_reopens_with_its_figure_and_no_error(open_notebook, project_directory):
    page = open_notebook("notebooks/0_start.ipynb")
    page.get_by_role("link", name="Fool a network").click()
    notebook = page.locator(".jp-NotebookPanel", has_text="Tutorial 1.")
    expect(notebook.locator(".jp-RenderedImage img")).to_be_visible()  # The stored output.
    run_all_cells(page, notebook)
    slider, figure = wait_for_slider(notebook)
    assert_slider_redraws(slider, figure)
    expected_source = figure.get_attribute("src")

    page.keyboard.press("Control+s")
    path = project_directory / "notebooks/tutorials/1_fool_a_network.ipynb"
    wait_until(lambda: "widget-view" in path.read_text(encoding="utf-8"))
    # A copy gets a new kernel, which has none of the saved widgets.
    shutil.copy(path, path.with_name("reopened.ipynb"))
    notebook = get_notebook(open_notebook("notebooks/tutorials/reopened.ipynb"))
    expect(error := notebook.get_by_text("model not found")).to_be_attached()
    expect(error).to_be_hidden()
    expect(figure := notebook.locator(".jp-RenderedImage img")).to_be_visible()
    assert figure.get_attribute("src") == expected_source


def test_threshold_slider_keeps_the_calibrated_value(open_notebook, project_directory):
    """With exercise 5's score, the entropy itself, many images lie very near the threshold."""
    source = nbformat.read(path := project_directory / TUTORIAL_3, 4)
    cells = [cell for cell in source.cells if cell.cell_type == "code"]
    use_entropy = """
score_stretched = score_images
def score_images(images):
    scored = score_stretched(images)
    return lab.Scored(images, math.log(10) - (-scored.scores).exp(), scored.captions)"""
    show_figure = "figure = lab.read_a_detector(clean, adversarial, threshold)\nfigure"
    report_value = """
figure.controls["threshold"].observe(
    lambda change: open("values.txt", "a").write(f"{change.new == threshold}\\n"), "value"
)"""
    sources = [cell.source for cell in cells[:-1]]
    sources[1:3] = ["count = 20", sources[2] + use_entropy]
    sources += [show_figure, report_value]
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(text) for text in sources], metadata=source.metadata
        ),
        path,
    )
    run_all_cells(page := open_notebook(TUTORIAL_3))
    assert_slider_redraws(*wait_for_slider(get_notebook(page)))
    # One change away from the calibrated value, and one back to exactly that value.
    log_path = path.with_name("values.txt")
    assert wait_until(lambda: "True" in (text := log_path.read_text()) and text) == "False\nTrue\n"
