import csv
import io
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipubench.analysis.records import TrialRow, Tuning
from ipubench.measure.formatting import number
from ipubench.measure.records import read_record
from ipubench.measure.result import Result
from ipubench.report import ci
from ipubench.report.figures import result_rows
from ipubench.report.findings import Summary
from tests.analysis.stored import store
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"
HOSTILE = "</title><script>document.title='run'</script><img src=x> $\\frac{$"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(cli, tmp_path):
    old = store(tmp_path / "old.json", 100, environment__commit__time=1, environment__commit__subject=HOSTILE)
    new = store(tmp_path / "new.json", 80, environment__commit__time=2, config__optimizer__lr=0.5)
    others = [FIXTURES / f"{name}_v1.json" for name in ("comparison", "diagnosis", "tuning")]
    assert cli("report", new, old, *others).code == 0
    return tmp_path / "report.html"


@pytest.mark.parametrize(
    ("probe", "share"), [(0.2, ", MFU 55% (of the measured matmul peak)"), (0.1, ""), (None, "")]
)
def test_mfu_is_shown_only_when_the_measured_peak_is_plausible(tmp_path, probe, share):
    result = read_record(store(tmp_path / "run.json", tflops=0.11, matmul_tflops=probe), Result)
    assert dict(result_rows(result))["compute"].startswith(f"0.110 TFLOP/s{share};")


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Page(report.read_text())
    links = [value for _, found in page.tags for name, value in found.items() if name in ("src", "href")]
    assert len(links) >= 6 and all(link.startswith("data:") for link in links)
    assert "script" not in {tag for tag, _ in page.tags} and HOSTILE in page.text
    assert "80.00 samples/s in the latest of 2 runs, -20.0% from the first" in page.text
    assert "what differsrun 1run 2\noptimizer.lr0.0020.5" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(report, tmp_path):
    # The page forbids scripts, so the one that inspects it runs in a page around it.
    (tmp_path / "probe.html").write_text("""<iframe src="report.html" width="1100"></iframe><script>
      onload = () => { const page = frames[0].document, images = [...page.images];
        document.body.textContent = [images.filter(image => image.naturalWidth > 0).length, images.length,
          page.documentElement.scrollWidth <= 1100, page.querySelector("h1").innerText].join("|") }</script>""")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(
        ["chromium", *flags, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, check=True
    )
    drawn, images, fits, headline = Page(done.stdout).text.strip().split("|")
    assert drawn == images and int(drawn) >= 6 and fits == "true" and "95% interval" in headline


def test_a_report_refuses_what_is_not_a_result(cli, tiny):
    assert cli("report", tiny).code == cli("report", "absent.json").code == 2


@given(st.text())
def test_markdown_and_junit_stay_well_formed_for_any_text(text):
    summary = Summary("pass", [("base", text)])
    (row,) = ci.markdown(summary).splitlines()[4:]
    assert "<" not in row and row.replace("\\\\", "").replace("\\|", "").count("|") == 3
    assert ElementTree.fromstring(ci.junit("gate", "pass", summary, 1).encode()).tag == "testsuites"


@pytest.mark.parametrize(
    ("verdict", "tags"),
    [("pass", []), ("regression", ["failure"]), ("inconclusive", ["skipped"]), ("not_comparable", ["error"])],
)
def test_junit_has_all_that_ants_and_jenkinss_schemas_require(verdict, tags):
    suites = ElementTree.fromstring(ci.junit("gate", verdict, Summary("headline"), 1234.56789).encode())
    (suite,) = suites
    case = suite.find("testcase")
    assert not suites.attrib
    assert [child.tag for child in suite] == ["properties", "testcase", "system-out", "system-err"]
    assert all(map(suite.get, ("name", "package", "id", "hostname", "tests", "failures", "errors")))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", suite.get("timestamp"))
    assert suite.get("time") == "1234.568"
    assert case.attrib == {"classname": "ipubench.gate", "name": "throughput", "time": "1234.568"}
    assert [child.tag for child in case] == tags
    assert all(("type" in child.attrib) == (child.tag != "skipped") for child in case)


def test_csv_cells_are_not_evaluated_as_formulas():
    row = TrialRow(settings={"workload.model": "=1+1"}, status="failed", seconds=1, error="@SUM(A1)")
    tuning = read_record(FIXTURES / "tuning_v1.json", Tuning).model_copy(update={"trials": [row]})
    (found,) = csv.DictReader(io.StringIO(ci.trials_csv(tuning)))
    assert (found["workload.model"], found["error"]) == ("'=1+1", "'@SUM(A1)")


@given(st.floats(1e-4, 1e9))
def test_a_printed_rate_parses_back_to_its_value(rate):
    assert float(number(rate)) == pytest.approx(rate, rel=1e-3) and set(number(rate)) <= set("0123456789.")
