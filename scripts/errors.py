"""Failures that the user can act on."""


class ScriptError(Exception):
    """A failure whose message says enough without a traceback."""


class DownloadError(ScriptError):
    """A package or a model could not be fetched."""
