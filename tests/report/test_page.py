import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from ipubench.cli import main
from tests.report.records import FIXTURES, HOSTILE, LONG_NAME, store_every_kind, store_run

# The page forbids scripts, so the one that inspects it runs in a page around it.
PROBE = """<iframe src="report.html" width="1280"></iframe><iframe src="report.html" width="360"></iframe><script>
onload = () => { document.body.textContent = JSON.stringify([0, 1].map(at => {
  const page = frames[at].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(one => one.open = true);
  return {
    overflowing: all("html, section, .scroll").filter(one => one.scrollWidth > one.clientWidth).length,
    scales: all("img").map(image => image.width / image.naturalWidth),
    bars: all(".bars")[0] && [...all(".bars")[0].querySelectorAll(".bar")].map(bar => bar.offsetWidth),
    headline: page.querySelector("h1").innerText,
  } })) }</script>"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    store_every_kind(folder)
    assert main(["report", str(folder / "runs"), "--output", str(folder)]) == 0
    return folder / "report.html"


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Page(report.read_text())
    links = [
        value for _, found in page.tags for name, value in found.items() if name.startswith(("src", "href"))
    ]
    assert len(links) >= 10 and all(link.startswith("data:") for link in links)
    assert "script" not in {tag for tag, _ in page.tags} and HOSTILE in page.text


def test_regressions_come_first_and_their_explanation_is_drawn_once(report):
    page = Page(report.read_text())
    assert [found["class"] for tag, found in page.tags if tag == "section"][:4] == [*["regression"] * 3, ""]
    gate = Page(report.read_text().split("<section")[1]).text
    assert gate.count(LONG_NAME) == 1 and "module, 2.00 to 12.00 ms+10.00 ms" in gate


def test_a_script_has_its_phases_and_latency_drawn(report):
    text = Page(report.read_text()).text
    assert "backward 45%45.00 ms" in text and "p90 1,500.00 ms" in text
    assert "batch latencyp50 20 ms, p90 1,500 ms" in text
    assert "script.commandpython train.py --lr 0.1" in text


def test_only_the_settings_that_mattered_are_shown(cli, tmp_path):
    changes = {
        "config__optimizer__lr": 0.5,
        "config__val_iterator__batch_size": 9,
        "no_effect": ["scheduler.*"],
    }
    assert cli("report", store_run(tmp_path, 1, 1, config__scheduler__warmup_steps=77, **changes)).code == 0
    text = Page((tmp_path / "report.html").read_text()).text
    assert "optimizer.lr0.5" in text
    assert not any(key in text for key in ("val_iterator", "scheduler.warmup_steps77", "num_io_tiles"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_fits_a_laptop_and_a_phone(report, tmp_path):
    probe = report.with_name("probe.html")
    probe.write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--hide-scrollbars"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(["chromium", *flags, probe.as_uri()], capture_output=True, text=True, check=True)
    laptop, phone = json.loads(Page(done.stdout).text)
    for screen in (laptop, phone):
        assert screen["overflowing"] == 0 and screen["headline"].startswith("Regression")
        # The charts' text is 10 points, so at these scales it is 10 to 17 pixels high.
        assert len(screen["scales"]) >= 8 and all(0.74 < scale < 1.3 for scale in screen["scales"])
        longest = screen["bars"][0]
        assert [width / longest for width in screen["bars"]] == pytest.approx([1, 10 / 11, 3 / 11], abs=0.01)


def test_a_report_refuses_what_is_not_a_result(cli, tiny):
    assert cli("report", tiny).code == cli("report", "absent.json").code == 2


def test_markdown_needs_a_history(cli):
    done = cli("report", FIXTURES / "comparison_v1.json", "--markdown", "history.md")
    assert done.code == 2 and "none were given" in done.err
