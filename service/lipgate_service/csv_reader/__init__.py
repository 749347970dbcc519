"""A streaming reader for CSV files as spreadsheets save them."""

from lipgate_service.csv_reader.cells import MISSING_VALUE_MARKERS
from lipgate_service.csv_reader.header import CsvColumn
from lipgate_service.csv_reader.table import CsvBlock, CsvTable

__all__ = ["MISSING_VALUE_MARKERS", "CsvBlock", "CsvColumn", "CsvTable"]
