"""Comparison of JSON values with recorded snapshots. Added object keys pass; removals and changes fail."""

import json
import os
from pathlib import Path

import pytest

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
SNAPSHOTS_DIRECTORY = Path(__file__).parent / "snapshots"


def assert_matches_snapshot(name, actual, tolerance=1e-9):
    """Assert that `actual` contains `snapshots/<name>.json`, with floats equal within the absolute `tolerance`."""
    path = SNAPSHOTS_DIRECTORY / f"{name}.json"
    serialised = json.dumps(actual, indent=1, sort_keys=True, default=str)
    if os.environ.get("LIPGATE_RECORD_SNAPSHOTS") and not path.exists():
        path.write_text(serialised + "\n")
    assert_contains(json.loads(serialised), json.loads(path.read_text()), name, tolerance)


def assert_contains(actual, expected, location="value", tolerance=1e-9):
    """Assert that `actual` equals `expected`, ignoring object keys that `expected` lacks."""
    message = f"{location} is {actual!r:.200}, expected {expected!r:.200}"
    if isinstance(expected, dict):
        assert isinstance(actual, dict), message
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}; its keys are {list(actual)}"
            assert_contains(actual[key], value, f"{location}.{key}", tolerance)
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), message
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}[{index}]", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance, rel=0), message
    else:
        assert actual == expected, message


def get_field_names(value):
    """Return the nested object keys of a JSON value. The keys of a list's items are merged."""
    if isinstance(value, dict):
        return {key: get_field_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return {key: fields for item in value for key, fields in get_field_names(item).items()}
    return {}


def to_key_set(values):
    """Return `values` as object keys, so that a snapshot ignores their order and allows additions."""
    return dict.fromkeys(map(str, values), True)
