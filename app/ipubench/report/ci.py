"""Formats for other tools: Markdown for a pull request, JUnit XML, and CSV."""

from __future__ import annotations

import csv
import html
import io
import re
from typing import Any
from xml.etree import ElementTree

from ipubench.analysis.records import Tuning, Verdict
from ipubench.report.figures import printable
from ipubench.report.findings import Summary
from ipubench.report.terminal import summary_lines

_JUNIT_TAGS = {"regression": "failure", "inconclusive": "skipped", "not_comparable": "error"}
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])")
# What GitHub turns into a mention or a link even after a backslash; a zero-width space breaks it.
_AUTOMATIC = re.compile(r"@|:(?=//)|(?<=www)\.")


def markdown(section: Summary) -> str:
    lines = [f"### ipubench: {_text(section.headline)}", "", "| | |", "|---|---|"]
    lines += [f"| {_text(label)} | {_text(value)} |" for label, value in section.rows]
    return "\n".join([*lines, *(f"\n{_text(note)}" for note in section.notes), ""])


def junit(command: str, verdict: Verdict, section: Summary) -> str:
    tag = _JUNIT_TAGS.get(verdict)
    counts = {
        "failures": tag == "failure",
        "errors": tag == "error",
        "skipped": tag == "skipped",
        "tests": True,
    }
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", {name: str(int(count)) for name, count in counts.items()}, name="ipubench"
    )
    case = ElementTree.SubElement(suite, "testcase", classname=f"ipubench.{command}", name="throughput")
    detail = "\n".join(summary_lines(section))
    if tag:
        ElementTree.SubElement(case, tag, message=section.headline).text = detail
    ElementTree.SubElement(case, "system-out").text = detail
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(suites, encoding="unicode") + "\n"
    )


def trials_csv(tuning: Tuning) -> str:
    """One row a trial. A setting's cell is empty where it is the starting config's."""
    keys = list(dict.fromkeys(key for row in tuning.trials for key in row.settings))
    figures = ["status", "samples_per_sec", "loader_wait_fraction", "seconds", "error"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*keys, *figures])
    for row in tuning.trials:
        writer.writerow(map(_cell, [*map(row.settings.get, keys), *(getattr(row, name) for name in figures)]))
    return text.getvalue()


def _text(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(printable(text), quote=False))
    return _AUTOMATIC.sub(r"\g<0>&#8203;", escaped)


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
