import pytest

from tests.support.dashboard import run_populated_gateway


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with run_populated_gateway(tmp_path_factory.mktemp("site")) as harness:
        yield harness
