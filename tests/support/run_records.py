"""Builds valid run records for tests that run no model. Imports no torch."""

import json

from cale_bench.store.schema import RunRecord
from tests.support.paths import FIXTURES_DIRECTORY

TEMPLATE_PATH = FIXTURES_DIRECTORY / "format_1/tiny/demo/none+greedy-04ea5b33fd/run.json"


def build_run_record(**overrides):
    """Return the record of an incomplete baseline run. `overrides` are JSON values by top-level key."""
    content = json.loads(TEMPLATE_PATH.read_text())
    content |= {"complete": False, "metrics": {}, "changed": {}, "notes": [], "as_published": False}
    return RunRecord.from_json(content | overrides)
