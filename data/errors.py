"""The error that bad input raises."""


class DataError(ValueError):
    """Input that cannot be used. The message is one line: the file, the row and the cause."""
