"""Ratings whose text would take over a page that did not escape it."""

from tests import helpers

MARKUP = '"\'></bdi></svg><script>document.title="taken"</script><img src=x.png onerror=alert(1)>{{7*7}}&lt;'


def hostile_ratings():
    frame = helpers.synthetic(60, 50, 900)
    frame["item_name"] = "</style><svg onload=alert(1)>\u202eשכר 🍺\x07" + frame.item_id + "W" * 400
    frame["user_id"] += MARKUP
    frame["item_id"] += MARKUP
    frame["<iframe src=x.html>"] = "text"
    return frame.rename(columns={"aroma": "<b onmouseover=alert(1)>aroma", "taste": "t" * 60})
