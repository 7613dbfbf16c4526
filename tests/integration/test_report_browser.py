"""Renders reports in Chromium. The tests are skipped if it is not installed."""

import json
import re
import shutil
import tomllib
from contextlib import contextmanager

import numpy as np
import pytest

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.files import SAMPLES_DIRECTORY

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("google-chrome")
TIMEOUT_MILLISECONDS = 30_000
RELEASED_RUN_DIRECTORIES = sorted(path.parent for path in SAMPLES_DIRECTORY.rglob("config.toml"))

pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def open_report():
    """A context manager that opens a report, and fails on any console message, error, dialog or external request."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def open_page(path):
        url = path.resolve().as_uri()
        unexpected_events = []

        def record_event(event):
            unexpected_events.append(event)

        def check_request(request):
            if not request.url.startswith((url, "data:")):
                record_event(request)

        page = browser.new_page()
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, record_event)
        page.on("request", check_request)
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        yield page
        assert unexpected_events == []
        # An image exists only if XSS_PAYLOAD was parsed as markup.
        assert page.locator("img").count() == 0
        page.close()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH)
        yield open_page


@pytest.fixture
def text_page(open_report, text_run):
    with open_report(text_run.folder / "report.html") as page:
        yield page


@pytest.fixture(scope="module")
def example_index(text_run):
    return sae.examples(text_run.sae, text_run.folder / "cache", quiet=True)


@pytest.fixture(scope="module")
def sweep_runs(tmp_path_factory):
    dataset = sae.World(features=40, width=32, rows=20_000)
    return sae.sweep(dataset, out=tmp_path_factory.mktemp("sweep"), **FAST_TRAIN_KWARGS | {"l0": [2, 4]}).runs


@pytest.fixture(scope="module")
def grid_directory(activations, tmp_path_factory):
    """A sweep of 12 runs. Only the report of the whole sweep is written."""
    directory = tmp_path_factory.mktemp("grid")
    grid = {"arch": ["topk", "l1"], "lr": [0.1, 0.001, 0.01], "seed": [10, 2]}
    sae.sweep(activations[:2000], out=directory, report=False, **FAST_TRAIN_KWARGS | grid | {"samples": 512})
    sae.report(directory, quiet=True)
    return directory


def get_column_texts(page, column_number, table_selector="#latents"):
    return page.locator(f"{table_selector} tbody td:nth-child({column_number})").all_text_contents()


def get_listed_latents(page):
    return [int(text) for text in get_column_texts(page, 1)]


def test_report_shows_run_name_as_text(text_page, text_run):
    assert text_page.text_content("h1") == text_run.folder.name


def test_report_lists_methods_that_were_on(text_page):
    assert "were on: L0 controller, data initialization," in text_page.text_content("main")


def test_latent_browser_sorts_by_firing_rate(text_page, example_index):
    text_page.click("#latents th:has-text('rate')")
    rates = [example_index[latent].firing_rate for latent in get_listed_latents(text_page)]
    assert len(rates) == 64
    assert rates == sorted(rates, reverse=True)

    text_page.click("#latents th:has-text('rate')")
    assert example_index[get_listed_latents(text_page)[0]].firing_rate == min(rates)


def test_latent_browser_searches_by_token(text_page):
    text_page.fill("#search", "🦜")
    assert 0 < len(get_listed_latents(text_page)) < 64
    assert "🦜" in text_page.locator("#detail .peak").all_text_contents()


def test_latent_browser_lists_nothing_when_search_has_no_match(text_page):
    text_page.fill("#search", "no such token")
    assert text_page.text_content("#count") == "0 of 64 latents"


def test_latent_browser_shows_examples_as_text(text_page, example_index):
    displayed_text = ""
    for latent in range(0, 64, 4):
        examples = example_index[latent]
        expected = [example.text.replace("\n", "↵") for example in examples.top + examples.others]

        text_page.fill("#search", f"#{latent}")

        actual = text_page.locator("#detail .text").all_text_contents()
        assert actual == expected
        displayed_text += "".join(actual)
    assert "</script><img" in displayed_text
    assert "\ufffd" not in displayed_text


def test_latent_browser_links_to_nearest_latent(text_page, text_run):
    directions = text_run.sae.directions
    nearest_latent = (directions @ directions[60]).topk(2).indices[1]
    text_page.fill("#search", "#60")
    assert text_page.locator("#detail h3").all_text_contents()[-2:] == ["Nearest latents", "Promotes"]

    text_page.locator("#detail a").first.click()

    text_page.wait_for_selector(f"#detail h2:text-is('Latent {nearest_latent}')")


def wait_for_latent(page, latent):
    page.wait_for_selector(f"#detail h2:text-is('Latent {latent}')")


def test_back_reload_and_copied_address_open_same_latent(text_page):
    initial_latent, first_latent, second_latent = get_listed_latents(text_page)[:3]
    rows = text_page.locator("#latents tbody tr")
    rows.nth(1).click()
    wait_for_latent(text_page, first_latent)
    rows.nth(2).press("Enter")
    wait_for_latent(text_page, second_latent)

    text_page.go_back()
    wait_for_latent(text_page, first_latent)
    text_page.reload()
    wait_for_latent(text_page, first_latent)
    assert text_page.url.endswith(f"#{first_latent}")
    text_page.go_back()
    wait_for_latent(text_page, initial_latent)


def test_search_updates_address(text_page):
    text_page.fill("#search", "#17")

    assert text_page.url.endswith("#17")


def test_link_to_missing_latent_says_so(text_page):
    text_page.goto(f"{text_page.url}#64")

    text_page.wait_for_selector("#detail p:has-text('no latent 64')")
    assert text_page.locator("#detail h2").count() == 0


def test_selected_latent_is_visible_on_phone(text_page):
    text_page.set_viewport_size({"width": 375, "height": 667})
    latent = get_listed_latents(text_page)[1]

    text_page.locator("#latents tbody tr").nth(1).click()

    wait_for_latent(text_page, latent)
    assert -1 <= text_page.locator("#detail h2").bounding_box()["y"] < 667


def test_latent_browser_finds_text_of_several_tokens(text_page):
    text_page.fill("#search", "#5")
    spans = text_page.locator("#detail .text").first.locator("span")
    peak_index = spans.evaluate_all("spans => spans.findIndex((span) => span.className === 'peak')")
    tokens = spans.all_text_contents()[max(0, peak_index - 2) : peak_index + 3]
    assert len(tokens) >= 3

    text_page.fill("#search", "".join(tokens).upper())

    assert 5 in get_listed_latents(text_page)
    assert len(get_listed_latents(text_page)) < 64


def test_report_shows_checks_and_held_out_curve(open_report, trained_run):
    with open_report(trained_run.folder / "report.html") as page:
        assert page.text_content("#health > b") == "Healthy"
        assert page.locator("#health li", has_text="passed").count() == 6
        assert page.locator(".tiles div:has(span:text-is('dense')) b").text_content().endswith("%")
        assert "Measured on 4,000 held-out rows." in page.text_content("main")
        assert page.locator("svg[aria-label='Held-out explained variance']").count() == 1


def get_chart(page, title="Explained variance"):
    return page.locator(f"#comparison svg[aria-label='{title}']")


def get_tick_labels(page):
    return get_chart(page).locator(".x-ticks text").all_text_contents()


def get_legend_names(page):
    return page.locator("#comparison .legend span").all_text_contents()


def test_sweep_report_plots_l0_sweep_against_measured_l0(open_report, sweep_runs):
    with open_report(sweep_runs["l0-2"].folder.parent / "report.html") as page:
        assert page.input_value("#x-axis") == "measured L0"
        for title in ("Explained variance", "MCC", "F1"):
            assert get_chart(page, title).locator(".marker").count() == 2
        assert get_column_texts(page, 1, "main") == ["l0-2", "l0-4"]
        assert page.get_attribute("main a", "href") == "./l0-2/report.html"
        assert page.locator("#datasets").count() == 0


def test_sweep_report_plots_against_learning_rate_on_log_axis(open_report, grid_directory):
    with open_report(grid_directory / "report.html") as page:
        assert page.input_value("#x-axis") == "lr"
        assert get_tick_labels(page) == ["0.001", "0.01", "0.1"]
        assert get_legend_names(page) == [f"arch {arch}, seed {seed}" for arch in ("l1", "topk") for seed in (2, 10)]
        line_points = get_chart(page).locator("polyline").first.get_attribute("points").split()
        left, middle, right = (float(point.split(",")[0]) for point in line_points)
        assert middle - left == pytest.approx(right - middle)


def test_sweep_report_plots_against_selected_categorical_setting(open_report, grid_directory):
    with open_report(grid_directory / "report.html") as page:
        assert page.locator("#x-axis option").all_text_contents() == ["lr", "arch", "seed", "measured L0"]

        page.select_option("#x-axis", "arch")

        assert get_tick_labels(page) == ["l1", "topk"]
        assert get_legend_names(page) == [f"lr {lr}, seed {seed}" for lr in (0.001, 0.01, 0.1) for seed in (2, 10)]
        assert get_chart(page).locator(".marker").count() == 12
        assert get_chart(page).locator("polyline").count() == 0


def test_sweep_report_distinguishes_twelve_training_curves(open_report, grid_directory):
    with open_report(grid_directory / "report.html") as page:
        section = page.locator("section:has(h2:text-is('Training'))")
        lines = section.locator("svg[aria-label='Loss'] polyline").all()
        assert len({(line.get_attribute("stroke"), line.get_attribute("stroke-dasharray")) for line in lines}) == 12

        section.locator(".legend span").nth(9).focus()

        highlighted_series = section.locator("svg[aria-label='Loss'] [data-series]:not(.dimmed)")
        assert highlighted_series.get_attribute("data-series") == "9"


def test_comparison_marks_runs_on_different_data(open_report, sweep_runs, trained_run, tmp_path):
    directories = [sweep_runs["l0-2"].folder.parent, trained_run.folder]

    with open_report(sae.report(directories, out=tmp_path / "comparison.html", quiet=True)) as page:
        world_description, array_description = page.locator("#datasets li").all_text_contents()
        assert "20,000 rows" in world_description
        assert "40,000 rows" in array_description
        assert get_legend_names(page) == ["data 1", "data 2"]
        assert [series.locator(".marker").count() for series in get_chart(page).locator("[data-series]").all()] == [
            2,
            1,
        ]


def test_comparison_fits_phone_width(open_report, grid_directory):
    with open_report(grid_directory / "report.html") as page:
        page.set_viewport_size({"width": 375, "height": 667})

        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def compute_contrast_ratio(first_color, second_color):
    """Return the WCAG contrast ratio of two sRGB colors with channels from 0 to 255."""
    channels = np.array([first_color, second_color]) / 255
    linear_channels = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    luminances = linear_channels @ [0.2126, 0.7152, 0.0722]
    return (luminances.max() + 0.05) / (luminances.min() + 0.05)


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_strongest_highlight_keeps_text_readable(text_page, color_scheme):
    def read_color(selector, property_name):
        color = text_page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{property_name}")
        return np.array(re.findall(r"[\d.]+", color), dtype=float)

    text_page.emulate_media(color_scheme=color_scheme)

    *highlight, opacity = read_color("#detail .peak", "backgroundColor")
    background = opacity * np.array(highlight) + (1 - opacity) * read_color("body", "backgroundColor")
    assert compute_contrast_ratio(read_color("#detail .peak", "color"), background) >= 4.5


def test_report_shows_feature_recovery_when_ground_truth_is_known(open_report, sweep_runs):
    run = sweep_runs["l0-2"]
    expected_verdicts = [feature["verdict"] for feature in run.details["features"]]
    with open_report(run.folder / "report.html") as page:
        assert get_column_texts(page, 2, "section:has(h2:text('Feature recovery'))") == expected_verdicts
        reasons = get_column_texts(page, 10, "section:has(h2:text('Feature recovery'))")
        assert [bool(reason) for reason in reasons] == [verdict == "missed" for verdict in expected_verdicts]
        nearest_latents = get_column_texts(page, 7, "section:has(h2:text('Feature recovery'))")
        assert [int(text.split()[0]) for text in nearest_latents] == [
            item["nearest"] for item in run.details["features"]
        ]
        assert "Recovery is poor" in page.text_content("#health")


def test_latent_browser_shows_row_indices_when_data_has_no_text(open_report, sweep_runs):
    with open_report(sweep_runs["l0-2"].folder / "report.html") as page:
        assert page.locator("#detail .text").first.text_content().startswith("row ")


def test_report_flags_unfinished_run_when_log_is_truncated(open_report, trained_run, run_cli, tmp_path):
    shutil.copy(trained_run.folder / "config.toml", tmp_path)
    lines = (trained_run.folder / "metrics.jsonl").read_text().splitlines()
    # The log also has a byte order mark, CRLF line endings and blank lines.
    damaged_log = "\ufeff" + "\r\n\r\n".join(lines[:5]) + "\r\n" + lines[5][:20]
    (tmp_path / "metrics.jsonl").write_text(damaged_log, encoding="utf-8")

    run_cli("report", tmp_path, "--quiet")

    with open_report(tmp_path / "report.html") as page:
        assert "has not finished" in page.text_content("#health")


@pytest.mark.parametrize(
    "run_directory", RELEASED_RUN_DIRECTORIES, ids=lambda path: path.relative_to(SAMPLES_DIRECTORY).as_posix()
)
def test_report_describes_unfinished_run_of_earlier_release(open_report, run_directory, tmp_path):
    config = tomllib.loads((run_directory / "config.toml").read_text())
    log_path = run_directory / "metrics.jsonl"
    records = [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []
    logged_samples = [record["samples"] for record in records if record["event"] == "train"]

    path = sae.report(run_directory, out=tmp_path / "report.html", rows=0, quiet=True)

    with open_report(path) as page:
        assert f"{config['latents']:,} {config['arch']} latents" in page.text_content("main > p")
        assert f"ends at {max(logged_samples, default=0):,} of {config['samples']:,}" in page.text_content("#health")
        assert page.locator("svg[aria-label='L0']").count() == (1 if logged_samples else 0)
        has_uncentred_shrinkage = any("shrinkage_centred" in record for record in records)
        assert page.locator("svg[aria-label='Shrinkage']").count() == has_uncentred_shrinkage


def test_report_evaluates_sae_of_other_framework(open_report, text_run, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported_path = sae.export(text_run.sae, "saelens", "exported")

    run_cli("report", exported_path, "--data", text_run.folder / "cache", "--quiet")

    with open_report(tmp_path / "report.html") as page:
        assert page.text_content("#health")
        assert len(get_listed_latents(page)) == 64
        assert "explained variance" in page.text_content(".tiles")


def test_set_report_plots_sites_and_links_to_members(open_report, activations, tmp_path):
    sites = {"first": activations[:4000, :16], "second": activations[:4000, 16:]}
    sae.train(sites, per_site=True, out=tmp_path / "layers", **FAST_TRAIN_KWARGS)

    with open_report(tmp_path / "layers" / "report.html") as page:
        assert page.locator("h1").inner_text() == "layers"
        assert page.locator("section", has_text="Across the sites").locator(".marker").count() == 4 * 2
        links = [link.get_attribute("href") for link in page.locator("table a").all()]
        assert links == ["./0/report.html", "./1/report.html"]
