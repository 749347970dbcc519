import pytest

from lipgate_errors import InputError
from lipgate_service.addresses import parse_address


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("9000", ("127.0.0.1", 9000)),
        (":9000", ("127.0.0.1", 9000)),
        ("pi.local", ("pi.local", 1)),
        ("[::1]:2", ("::1", 2)),
    ],
)
def test_valid_address_is_parsed(address, expected):
    assert parse_address(address, default_port=1) == expected


@pytest.mark.parametrize("address", ["http://pi", "pi:99999", "pi:port"])
def test_invalid_address_is_rejected(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_address(address, default_port=1)
