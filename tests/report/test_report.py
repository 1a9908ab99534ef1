"""Tests of the report's diagnostics, run comparison, plot geometry and HTML page."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodel_rl
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.report import comparison, plots
from worldmodel_rl.report.stored_run import StoredRun

MARKUP_TEXT = '<img src=x onerror="document.title=1">"]--> x {{7*7}}'
VIEWPORT_WIDTH = 380


def make_stored_run(real_returns=(), **overrides):
    hparams = {"model_free": False, "seed": 0, "game": "pong", "epochs": 1} | overrides
    description = {"hparams": hparams, "observation_space": 0, "action_space": 0, "logged_digest": ""}
    return StoredRun("run", description, [], {"eval_returns": real_returns}, {})


@pytest.fixture(scope="module")
def markup_run_directory(corridor_run, tmp_path_factory):
    """A copy of a run with HTML, Mermaid and Jinja syntax in its name and in a setting."""
    directory = shutil.copytree(corridor_run.directory, tmp_path_factory.mktemp("runs") / "<b>markup")
    description = json.loads((directory / "run.json").read_text())
    description["hparams"]["rl_env_name"] = MARKUP_TEXT
    (directory / "run.json").write_text(json.dumps(description))
    return directory


@pytest.fixture(scope="module")
def report_paths(corridor_run, markup_run_directory):
    directories = [markup_run_directory, corridor_run.directory]
    return {
        "single": worldmodel_rl.write_report(markup_run_directory),
        "comparison": worldmodel_rl.write_report(directories, markup_run_directory.parent),
    }


@pytest.fixture(scope="module")
def browser():
    playwright_api = pytest.importorskip("playwright.sync_api")
    if not (chromium_path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed.")
    with playwright_api.sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium_path, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 800}) as browser_page:
        yield browser_page


def test_group_runs_pools_seeds_with_t_interval():
    runs = [make_stored_run(real_returns=[seed], seed=seed) for seed in (1, 2, 3)]
    pong, boxing = comparison.group_runs([*runs, make_stored_run(real_returns=[9], game="boxing")])
    assert pong.name == "game=pong"
    assert pong.mean_return == 2
    assert pong.confidence_margin == pytest.approx(4.3027 / 3**0.5, abs=1e-4)
    assert boxing.name == "game=boxing"
    assert boxing.confidence_margin is None


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1))
def test_plot_axes_contain_every_point(values):
    plot = plots.Plot("", "", [plots.Series("", range(len(values)), values)])
    assert 2 <= len(plot.y_ticks) <= 8
    assert all(plot.TOP <= y <= plot.BOTTOM for _, y in plot.project_series(plot.series[0]))


@pytest.mark.parametrize("report_type", ["single", "comparison"])
def test_page_escapes_user_text(page, report_paths, report_type):
    page.goto(report_paths[report_type].as_uri())
    assert MARKUP_TEXT in page.locator("body").inner_text()
    assert page.locator("img, b, script").count() == 0


@pytest.mark.parametrize("report_type", ["single", "comparison"])
def test_page_fits_narrow_viewport(page, report_paths, report_type):
    page.goto(report_paths[report_type].as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH


def test_page_requests_no_other_resources(page, report_paths):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    urls = [path.as_uri() for path in report_paths.values()]
    for url in urls:
        page.goto(url)
        page.locator("body").inner_text()  # Lets Playwright deliver pending request events.
    assert requested_urls == urls


def test_page_shows_diagnostics_plots_and_all_sections(page, report_paths):
    page.goto(report_paths["single"].as_uri())
    assert page.locator(".verdict strong").all_inner_texts() == [
        "The evidence on the model is inconclusive.",
        "Simulated returns match real returns.",
    ]
    curve = page.locator("figure", has_text="Action probabilities").locator("polyline").first
    assert curve.bounding_box()["width"] > 100
    assert page.locator("h2").count() == 10


def test_mermaid_output_escapes_user_text(markup_run_directory, capsys):
    main(["report", str(markup_run_directory), "--mermaid"])
    source = capsys.readouterr().out
    assert "#60;img src#61;x" in source
    assert source.count("-->") == 7


def test_write_report_does_not_overwrite_other_file(corridor_run, tmp_path):
    (tmp_path / "report.html").write_text("unrelated content")
    with pytest.raises(UserError, match="is not a report"):
        worldmodel_rl.write_report(corridor_run.directory, tmp_path)


def test_write_report_rejects_directory_without_run(tmp_path):
    with pytest.raises(UserError, match="No run in"):
        worldmodel_rl.write_report(tmp_path)
