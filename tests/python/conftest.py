"""tests/python.rs runs these tests."""

import json
import os
from pathlib import Path

DATA = Path(os.environ["PORTFIRE_TEST_DATA"])


def expected(name):
    path = Path(__file__).parent.parent / f"reference/expected/{name}.json"
    return json.loads(path.read_bytes())["cases"]
