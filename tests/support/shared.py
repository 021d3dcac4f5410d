"""Other people's test data, which is kept outside this repository."""

import json
import os
from pathlib import Path

import pytest

from support.needs import lack

FOLDER = Path(os.environ.get("UPSWELL_SHARED") or Path(__file__).parents[3] / "shared")


def shared_file(name):
    path = FOLDER / name
    if not path.exists():
        lack(f"{path} is missing: point UPSWELL_SHARED at the folder of reference data")
    return path


def vectors(name):
    return json.loads(shared_file(f"vectors/{name}.json").read_text())


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])
