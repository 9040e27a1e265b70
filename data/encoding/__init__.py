"""From the user's tables to codes and sparse matrices, and back to the user's ids."""

from bpfis.data.encoding.encoding import Encoding
from bpfis.data.encoding.rows import Rows
from bpfis.data.encoding.shapes import Tables

__all__ = ["Encoding", "Rows", "Tables"]
