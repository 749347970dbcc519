"""Each parser accepts mutated input or rejects it cleanly. benchmarks/fuzz_gateway.py runs for longer."""

import random

import pytest

from tests.support import gateway_fuzz


@pytest.mark.parametrize("target_name", gateway_fuzz.TARGETS)
def test_mutated_input_is_accepted_or_rejected(target_name, tmp_path):
    results = gateway_fuzz.fuzz_target(target_name, 300, random.Random(1), tmp_path)
    assert results["read"] and results["refused"]
