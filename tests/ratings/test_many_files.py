"""Small files that are laid out alike are read together, with the result of reading them one by one."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mccr_dist.config.input import InputSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import plan_read, read_ratings
from mccr_dist.store import Location, list_inputs


def rows_of(file):
    return [{"user": f"u{n}" if (file, n) != (7, 2) else "", "item": f"i{file}", "rating": n + 1} for n in range(5)]


def as_csv(rows, header="user,item,rating\n"):
    return header + "\n".join(",".join(map(str, row.values())) for row in rows)


WRITERS = {
    "csv": (lambda rows, path: path.write_text(as_csv(rows)), 4),
    "no header": (lambda rows, path: path.write_text(as_csv(rows, "")), 3),
    "jsonl": (lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))), 3),
    "parquet": (lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path), 3),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_small_files_share_a_piece_and_keep_their_own_positions(kind, tmp_path):
    save, position = WRITERS[kind]
    for file in range(12):
        save([] if file == 3 else rows_of(file), tmp_path / f"{file:02}")
    files, settings = list_inputs(Location.of(tmp_path)), InputSettings(columns={"user": 1, "item": 2, "overall": 3})
    joined, alone = read_ratings(files, settings), read_ratings(files, settings, piece_bytes=40)
    assert (len(joined.plan.pieces), joined.ratings, len(alone.plan.pieces) >= 11) == (1, 54, True)
    assert (joined.table, joined.summary()) == (alone.table, alone.summary())
    assert joined.rejects.to_pylist() == [
        {"source": str(tmp_path / "07"), "position": position, "reason": "no user id"}
    ]
    assert "1 of the files, such as 03, have no rows." in joined.plan.warnings


def test_validation_files_share_no_piece_with_the_others(write, tmp_path):
    paths = [write(as_csv(rows_of(file)), f"{file}.csv") for file in range(5)]
    plan = plan_read(list_inputs(Location.of(tmp_path)), InputSettings(), apart={str(path) for path in paths[3:]})
    assert [(piece.file, piece.files) for piece in plan.pieces] == [(0, 3), (3, 2)]


def test_an_open_quote_ends_with_its_file(read, write, tmp_path):
    write('user,item\na,x\nb,"y', "1.csv")
    write('user,item\nc,z"\n', "2.csv")
    ratings = read(tmp_path)
    assert (ratings.table["item_id"].to_pylist(), ratings.rejects["position"].to_pylist()) == (["x", 'z"'], [3])


def test_each_file_keeps_its_own_order_of_day_and_month(read, write, tmp_path):
    write("user,item,date\na,x,25/12/2020\nb,x,01/02/2020\n", "1.csv")
    write("user,item,date\nc,x,12/25/2020\nd,x,02/01/2020\n", "2.csv")
    assert read(tmp_path, needs_time=True).table["time"].to_pylist() == [1_608_854_400, 1_580_515_200] * 2


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, tmp_path / "p*"):
        with pytest.raises(InputError, match="pipe is a pipe, socket or device"):
            list_inputs(Location.of(path))


def test_a_dangling_link_is_named(write, tmp_path):
    write("user,item\na,x\n")
    (tmp_path / "old.csv").symlink_to(tmp_path / "gone.csv")
    for path in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(InputError, match=r"old\.csv is a link to a file that does not exist"):
            list_inputs(Location.of(path))
