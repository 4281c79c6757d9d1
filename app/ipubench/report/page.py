"""One self-contained HTML page from stored records."""

from __future__ import annotations

from typing import Sequence

import jinja2

from ipubench.analysis.history.series import Series
from ipubench.report import history
from ipubench.report.cards import CARDS, Card, series_card
from ipubench.results.records import Record
from ipubench.results.result import Result

KINDS = tuple(CARDS)
_MAX_RUN_CARDS = 12


def page(records: Sequence[tuple[str, Record]], all_series: Sequence[Series] = ()) -> str:
    """Render (display name, record) pairs as HTML. Results are shown through `all_series`, their histories."""
    cards = [CARDS[type(record)](name, record) for name, record in records if not isinstance(record, Result)]
    cards += [series_card(series) for series in all_series if series.runs[1:]]
    cards.sort(key=lambda card: card.css_class != "regression")
    if all_series[1:]:
        cards.append(Card("The latest rate of each", history.overview(all_series)))
    # A history's card covers all its runs, so only its latest gets a card of its own.
    runs = [run for series in all_series for run in series.runs[::-1][: 1 if series.has_trend else None]]
    cards += [CARDS[Result](run.name, run.result) for run in runs[:_MAX_RUN_CARDS]]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ipubench.report", ""), autoescape=True)
    return environment.get_template("page.html").render(cards=cards)
