"""Reading tables as people save them, and writing CSV that is safe to open in a spreadsheet."""

from bpfis.data.tables.files import read_table
from bpfis.data.tables.writing import significant, write_csv

__all__ = ["read_table", "significant", "write_csv"]
