"""The errors that a failed fit raises."""


class FitError(RuntimeError):
    """A fit that cannot go on."""


class Diverged(FitError):
    """One that would only fail again if it were resumed."""
