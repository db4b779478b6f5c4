"""The two ways in which work is turned down."""


class BadInput(Exception):
    """Refused before any work: one message, exit 2. It names the key and what is allowed."""


class Unsupported(Exception):
    """Each setting is valid, but they cannot work together. Recorded as a result, so that a sweep goes on."""
