"""`kvattn advise`: measures which cache formats a model can take."""


class AdviceError(Exception):
    """A problem that the user can fix, and that needs no traceback."""
