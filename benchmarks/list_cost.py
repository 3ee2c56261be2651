"""What reasons, names, predicted ratings and a cap add to the recommend stage, at RB-Extended's shape."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.common import hardware, print_table
from benchmarks.scale import ITEMS, RATINGS, USERS
from mccr_dist import run_stage
from mccr_dist.monitoring.events import Event, StageFinished, StageStarted
from mccr_dist.ranking import list_tables
from mccr_dist.ratings.synth import synthesize, synthesize_catalogue


def recommend_seconds(output: Path, **lists: object) -> float:
    """The CPU seconds of the stage, run anew."""
    marks = []

    def watch(event: Event) -> None:
        if isinstance(event, StageStarted | StageFinished) and event.stage == "recommend":
            marks.append(time.process_time())

    for file in (output / "latest.json", *output.glob("runs/*/published.json"), *output.glob("runs/*/topn/_*.json")):
        file.unlink(missing_ok=True)
    run_stage("recommend", output=output, force=True, lists=lists, progress=watch)
    print(f"{lists}: {marks[1] - marks[0]:.1f} s", flush=True)
    return marks[1] - marks[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        output, train = Path(name), {"max_steps": 15, "threads": 1}
        data = {"input": synthesize(USERS, ITEMS, RATINGS), "items": synthesize_catalogue(USERS, ITEMS)}
        run_stage("prepare", output=output, engine="local", train=train, item_item={"weight": 0.5}, **data)
        run_stage("train", output=output)
        whole = list_tables.list_table

        def bare(ranker: object, users: object, *rest: object) -> object:
            """The columns that a run without rating values gets: no names, predictions or reasons."""
            vars(users.graph)["info"] = replace(users.graph.info, valued=False)
            return whole(ranker, users, *rest)

        with patch.object(list_tables, "list_table", bare):
            rows = [("Ids and scores alone", recommend_seconds(output))]
        rows.append(("With names, predicted ratings and reasons", recommend_seconds(output)))
        rows.append(("And at most 10 of a brewery", recommend_seconds(output, max_per={"brewery": 10})))
        rows.append(("Or at most 3 of a style", recommend_seconds(output, max_per={"brewery": None, "style": 3})))
    print(hardware())
    print_table(("Lists", "CPU s", "Ratio"), [(label, seconds, seconds / rows[0][1]) for label, seconds in rows])


if __name__ == "__main__":
    main()
