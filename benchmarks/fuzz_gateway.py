"""Fuzzes the gateway's parsers for longer than the tests do. Stops at the first crash."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support import gateway_fuzz


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="inputs for each parser")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = {
            name: gateway_fuzz.fuzz_target(name, args.count, random.Random(args.seed), Path(directory))
            for name in gateway_fuzz.TARGETS
        }
    print(json.dumps(result, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
