import re

from ipubench.workloads.registry import config_schema
from tests.support import ROOT
from tools import config_reference

KEYS, SECTIONS = config_schema().all_keys(), config_schema().all_sections()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text() == config_reference.reference()


def test_links_lead_somewhere():
    def exists(page, link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not exists(page, link)] == []


def test_keys_that_the_docs_name_exist():
    sections = "|".join(section for section in SECTIONS if "." not in section and section != "workload")
    pattern = re.compile(rf"(?:--|`|\"| )((?:{sections})\.[a-z_.]*[a-z])\b(?![_(])")
    named = {key for page in PAGES for key in pattern.findall(page.read_text())}
    assert len(named) > 20 and named - {*KEYS, *SECTIONS, "encoder.encoders"} == set()
