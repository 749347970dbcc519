import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_errors import InputError
from lipgate_service.csv_reader import CsvColumn, CsvTable

COLUMNS = [CsvColumn("t", "time", ("time",)), CsvColumn("node"), CsvColumn("rssi_dbm", "number", optional=True)]
DEVICE_COLUMNS = [CsvColumn("name", aliases=("device",)), CsvColumn("room", optional=True)]
NOON_TIMESTAMP = 1706702400.0  # 2024-01-31 12:00 UTC
EXPECTED_ROWS = [(NOON_TIMESTAMP, "a", -60.5), (NOON_TIMESTAMP + 1.5, "b", 1234.0)]


def create_table(directory, content, columns=COLUMNS, **options):
    path = directory / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return CsvTable(path, columns, **options)


@pytest.mark.parametrize(
    "text",
    [
        "t,node,rssi_dbm\n1706702400,a,-60.5\n1706702401.5,b,1234\n",
        "\ufeffTime;NODE;RSSI (dBm)\r\n1706702400;a;-60,5\r\n1706702401,5;b;1234",
        "sep=;\nt;node;rssi_dbm\n1.706.702.400;a;−60,5\n1.706.702.401,5;b;1.234,0\n",
        'Node survey,,\n\nnode, t, rssi_dbm,\n a, 1706702400, -60.5,\n,,\n\nb,"1,706,702,401.5","1,234.0"\n\n',
        "t\tnode\trssi_dbm\r2024-01-31T13:00:00+01:00\ta\t-60.5\r2024-01-31 12:00:01.5Z\tb\t1234\r",
        "t|node|rssi_dbm\n1/31/2024 12:00|a|-60.5\nt|node|rssi_dbm\n1/31/24 12:00:01.5 PM|b|1234\n",
        't,node,rssi_dbm,note\n31-Jan-24 12:00,a,-60.5,"two\nlines"\n"January 31, 2024 12:00:01.5",b,1234,\n',
    ],
)
def test_spreadsheet_dialects_give_identical_rows(tmp_path, text):
    assert list(create_table(tmp_path, text)) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs a heading row with t, node"),
        ("t,name\n1,a\n", "needs a heading row with node; line 1 has t, name"),
        ("t,node,Node\n1,a,b\n", "line 1: two columns could be node"),
        ('title\nt,node\n1,"a\nb"\n\nsoon,c\n', "line 6: t 'soon' is neither seconds nor a date"),
        ("t,node\n1,\n", "line 2: node is empty"),
        ("t,node,rssi_dbm\n1,a,inf\n", "line 2: rssi_dbm 'inf' is not a finite number"),
        ("t,node,rssi_dbm\n1,a,-60,5\n", "line 2: 4 cells under 3 headings"),
        ('t,node,rssi_dbm\n1,a,"1,234"\n', "line 2: rssi_dbm '1,234' may be thousands or a decimal"),
        ("t;node;rssi_dbm\n1,5;a;1.234\n", "line 2: rssi_dbm '1.234' may be thousands or a decimal"),
        ("t,node\n01/02/2024,a\n", "line 2: t '01/02/2024' may have the day or the month first"),
        ("t,node\n1,a\n1.16E+09,a\n", "line 3: t '1.16E+09' was rounded"),
        ("t,node\n2024-02-30,a\n", "not a date that exists"),
        ("t,node\n1,é\n".encode("latin-1"), "is not UTF-8"),
        ("t,node\n" + "1,a\n" * 2000 + "x,a\n", "line 2002"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, text, expected_message):
    with pytest.raises(InputError) as raised:
        list(create_table(tmp_path, text))
    assert expected_message in str(raised.value)


@pytest.mark.parametrize("title", ["Device\n", "Name\n\n"])
def test_title_that_matches_a_column_is_skipped(tmp_path, title):
    assert list(create_table(tmp_path, title + "name\nhall\n", DEVICE_COLUMNS)) == [("hall", None)]


@pytest.mark.parametrize("text", ["Device\nBuilding 3\nname\nhall\n", "device,room\n\nname,kitchen\n"])
def test_ambiguous_heading_row_is_rejected(tmp_path, text):
    with pytest.raises(InputError, match="line 3: this looks like the heading row"):
        create_table(tmp_path, text, DEVICE_COLUMNS)


def test_later_date_disambiguates_day_and_month(tmp_path):
    table = create_table(tmp_path, "t,node\n01/02/2024 12:00,a\n31/01/2024 12:00,a\n")
    assert [row[0] for row in table] == [NOON_TIMESTAMP + 86400, NOON_TIMESTAMP]


def test_extra_columns_are_read_on_request(tmp_path):
    table = create_table(tmp_path, "t,Temperature,node,Humidity\n1,20.5,a,\n", extra_column_kind="number")
    assert table.extra_headings == ["Temperature", "Humidity"]
    assert list(table.iter_numbered_rows()) == [(2, (1.0, "a", None, 20.5, None))]


def test_gzip_is_read_and_truncated_gzip_is_rejected(tmp_path):
    path = tmp_path / "table.csv.gz"
    compressed = gzip.compress(b"t,node\n" + b"1,a\n" * 1000)
    path.write_bytes(compressed)
    assert len(list(CsvTable(path, COLUMNS))) == 1000
    path.write_bytes(compressed[:-10])
    with pytest.raises(InputError, match="damaged gzip"):
        list(CsvTable(path, COLUMNS))


@given(st.lists(st.tuples(st.floats(0, 1e10), st.integers(-9999, 9999)), max_size=20), st.sampled_from(",;\t"))
def test_numbers_round_trip_with_any_separator(tmp_path_factory, rows, separator):
    lines = [separator.join(["t", "node", "rssi_dbm"])]
    for timestamp, hundredths in rows:
        line = separator.join([f"{timestamp:.4f}", "a", f"{hundredths / 100}"])
        lines.append(line if separator == "," else line.replace(".", ","))
    table = create_table(tmp_path_factory.mktemp("table"), "\n".join(lines))
    assert list(table) == [(float(f"{timestamp:.4f}"), "a", hundredths / 100) for timestamp, hundredths in rows]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_multiline_cell_at_block_boundary_keeps_values_and_line_numbers(tmp_path, newline):
    multiline_index = 1023
    names = [f"n{index}" for index in range(4000)]
    lines = [f"{index},{index % 7},{name}" for index, name in enumerate(names)]
    names[multiline_index] = f"two{newline}lines"
    lines[multiline_index] = f'{multiline_index},{multiline_index % 7},"{names[multiline_index]}"'
    table = create_table(tmp_path, newline.join(["t,rssi_dbm,node", *lines, ""]))
    assert list(table.iter_numbered_rows()) == [
        (index + (3 if index > multiline_index else 2), (index, name, index % 7)) for index, name in enumerate(names)
    ]


def test_long_row_after_short_row_is_rejected(tmp_path):
    with pytest.raises(InputError, match="line 3: 4 cells under 3 headings"):
        list(create_table(tmp_path, "t,node,rssi_dbm\n1,2\n3,4,5,6\n"))
