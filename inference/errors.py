"""The error that a failed fit raises."""


class FitError(RuntimeError):
    """A fit that cannot go on."""
