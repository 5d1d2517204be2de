"""A report as one HTML page that loads nothing and runs nothing."""

import base64
import html
from collections.abc import Iterable
from importlib.resources import files

from gemmate.report import units
from gemmate.report.document import Chart, Headline, Report, Section, Table

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _text(text: str) -> str:
    return html.escape(units.visible(text))


def _each(tag: str, texts: Iterable[str], kind: str = "") -> str:
    opening = f'{tag} class="{kind}"' if kind else tag
    return "".join(f"<{opening}>{_text(text)}</{tag}>" for text in texts if text)


def _headline(headline: Headline) -> str:
    verdicts = {one.verdict for one in headline.compared}
    kind = "slower" if "slower" in verdicts else "faster" if "faster" in verdicts else "plain"
    return (
        f'<li class="{kind}"><h3>{_text(headline.topic)}</h3><b>{_text(headline.figure)}</b>'
        f"{_each('p', [headline.meaning])}{_each('em', [headline.judgement])}</li>"
    )


def _table(table: Table) -> str:
    kinds = ["" if unit is units.TEXT else "number" for unit in table.columns.values()]

    def row(tag: str, cells: Iterable[str]) -> str:
        shown = (
            _each(tag, [cell], "slower" if cell == "slower" else kind)
            for cell, kind in zip(cells, kinds, strict=True)
        )
        return f"<tr>{''.join(shown)}</tr>\n"

    return (
        f"<details{'' if table.detail else ' open'}><summary>{_text(table.title)}</summary>"
        f'<div class="scroll"><table><thead>{row("th", table.columns)}</thead><tbody>\n'
        f"{''.join(row('td', cells) for cells in table.shown)}</tbody></table></div></details>"
    )


def _figure(chart: Chart, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return (
        f'<figure><img alt="{_text(chart.title)}" src="{source}">'
        f"{_each('figcaption', [chart.caption])}</figure>\n"
    )


def _section(index: int, section: Section, svgs: dict[str, bytes]) -> str:
    figures = "".join(_figure(chart, svgs[chart.name]) for chart in section.charts)
    return f"""<section id="s{index}"><h2>{_text(section.title)}</h2>
{_each("p", [section.intro])}
<div class="charts">{figures}</div>
{"".join(map(_table, section.tables))}
{_each("p", section.notes, "note")}</section>
"""


def page(report: Report, svgs: dict[str, bytes]) -> str:
    sections = list(enumerate(report.sections))
    links = (f'<a href="#s{index}">{_text(section.title)}</a>' for index, section in sections)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_text(": ".join(["gemmate report", *report.hardware[:1]]))}</title>
<style>{files("gemmate.report").joinpath("page.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<header><h1>gemmate report</h1>{_each("p", report.hardware)}</header>
{_each("p", report.problems, "problem")}
<ul class="headlines">{"".join(map(_headline, report.headlines))}</ul>
{_each("pre", report.commands)}
<nav>{" ".join(links)}</nav>
{"".join(_section(index, section, svgs) for index, section in sections)}
</body>
</html>
"""
