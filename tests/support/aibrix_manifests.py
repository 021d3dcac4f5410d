"""The manifests in AIBrix's repository."""

import yaml
from typer.testing import CliRunner

from support.shared import shared_file
from upswell.cli.main import app

FOLDER = shared_file("aibrix-manifests")
ROWS = [line.split(" | ") for line in (FOLDER / "index.txt").read_text().splitlines() if ".yaml | " in line]
WHOLE = [row[0].removesuffix(".yaml") for row in ROWS if "fragment" not in row[-1]]

CACHE = "gpu_cache_usage_perc"


def path_of(name):
    return FOLDER / f"{name}.yaml"


def manifest(name):
    return yaml.safe_load(path_of(name).read_text())


def validate(name, output):
    return CliRunner().invoke(app, ["validate", str(path_of(name)), "-o", output])
