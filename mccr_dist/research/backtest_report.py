"""A backtest as one HTML page."""

from mccr_dist.evaluation.report.charts import lines
from mccr_dist.evaluation.report.page import template
from mccr_dist.research.backtest import FIGURES, Backtest


def render_backtest(found: Backtest) -> str:
    def chart(figure: str) -> object:
        series = {one.name: list(enumerate((night[figure] for night in one.by_night), 1)) for one in found.systems}
        return lines(series, axis="night")

    return template("backtest.html").render(
        vars(found), figures=FIGURES, charts={name: chart(name) for name in FIGURES[:2]}
    )
