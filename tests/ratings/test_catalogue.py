import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mccr_dist.errors import InputError
from mccr_dist.ratings import read_catalogue
from mccr_dist.store import Location

ITEMS = [
    {"item_id": "007", "item_name": "Café, Le", "style": "IPA", "abv": "5.0"},
    {"item_id": "8", "item_name": None, "style": None, "abv": "4"},
]


@pytest.mark.parametrize(
    "content",
    [
        'beer_id,title,style,abv\n007,"Café, Le",IPA,5.0\n8,,,4\n007,"Café, Le",IPA,5.0\n',
        "Our beers\n\nstyle;Name;ID;abv\nIPA;Café, Le;007;5.0\n;;8;4\n".encode("latin-1"),
        '{"sku": "007", "name": "Café, Le", "style": "IPA", "abv": 5.0}\n{"sku": 8, "abv": 4}\n',
    ],
)
def test_text_cells_stay_text(content, write):
    assert read_catalogue(Location.of(write(content))).to_pylist() == ITEMS


def test_parquet_keeps_its_types_and_spells_ids_as_the_ratings_do(tmp_path):
    table = pa.table(
        {"item_id": [7.0, 8.0, 7.0], "in_stock": [True, False, True], "tags": [["a", "b"], [], ["a", "b"]]}
    )
    pq.write_table(table, tmp_path / "items.parquet")
    assert read_catalogue(Location.of(tmp_path)).to_pydict() == {
        "item_id": ["7", "8"],
        "item_name": [None, None],
        "in_stock": [True, False],
        "tags": [["a", "b"], []],
    }


def test_json_keeps_its_lists_and_its_late_fields(write):
    early = '{"id": 1, "tags": ["a", 2], "text": "%s"}\n' % ("x" * 300_000)
    table = read_catalogue(Location.of(write(early * 3 + '{"id": 2, "tags": "b", "size": {"cl": 33}}\n')))
    assert (table["tags"].to_pylist(), table["size.cl"].to_pylist()) == ([["a", "2"], ["b"]], [None, "33"])


def test_files_may_differ_in_their_columns(write, tmp_path):
    write("item_id,style\n1,IPA\n", "in/1.csv")
    write("brewery,item_id\nOld,2\n", "in/2.csv")
    table = read_catalogue(Location.of(tmp_path / "in"))
    assert (table["style"].to_pylist(), table["brewery"].to_pylist()) == (["IPA", None], [None, "Old"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("code,style\n1,IPA\n", "needs one column of item ids, named item_id, but has 'code', 'style'"),
        ("beer_id,product_id\n1,2\n", "needs one column of item ids"),
        ("item_id,style\n1,IPA\n1,Stout\n", "item '1' twice, with style as 'IPA' and as 'Stout'"),
        ("item_id,style\n1,IPA\n,Stout\n", "has no id in 'item_id'"),
        ("item_id,style\n1,IPA\n2\n3,Stout\n", "Line 3 .*too few cells"),
        ("item_id,style,style\n1,a,b\n", "two columns named 'style'"),
        ("item_id,style\n", "no items"),
    ],
)
def test_what_cannot_be_used_is_named(content, message, write):
    with pytest.raises(InputError, match=message):
        read_catalogue(Location.of(write(content)))
