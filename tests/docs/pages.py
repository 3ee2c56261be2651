"""Running the examples of a page of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def examples(page, heading=""):
    """The language and the code of each example under a heading, by default of the whole page."""
    text = (DOCS / page).read_text()
    text = text.partition(f"\n## {heading}")[2].partition("\n## ")[0] if heading else text
    found = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
    assert found
    return found


def follow(page, heading=""):
    """Run them in the working folder. Returns what the commands printed, and the names that the Python left."""
    printed, names = "", {}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in examples(page, heading):
        if language == "python":
            exec(code, names)
        else:
            printed += subprocess.check_output(["bash", "-ec", code], env=os.environ | {"PATH": path}, text=True)
    return printed, names
