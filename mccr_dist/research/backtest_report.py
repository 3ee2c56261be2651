"""A backtest as one HTML page."""

from mccr_dist.evaluation.report.charts import dated_lines
from mccr_dist.evaluation.report.page import template
from mccr_dist.research.backtest import FIGURES, Backtest

_LABELS = dict(zip(FIGURES, ("NDCG@20", "Recall@20", "HR@20"), strict=True))


def render_backtest(found: Backtest) -> str:
    def chart(figure: str) -> object:
        cuts = [night.cut for night in found.nights]
        series = {one.name: [night[figure] for night in one.by_night] for one in found.systems}
        return dated_lines({name: list(zip(cuts, values, strict=True)) for name, values in series.items()})

    charts = {_LABELS[name]: chart(name) for name in FIGURES[:2]}
    return template("backtest.html").render(
        vars(found), dates=found.dates, sentences=found.sentences, figures=_LABELS, charts=charts
    )
