"""The ways in which work is turned down."""

from __future__ import annotations

import errno
import shutil

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_SUCH_PLACE = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class BadInput(Exception):
    """Refused before any work: one message, exit 2. It names the key and what is allowed."""


class Unsupported(Exception):
    """Each setting is valid, but they cannot work together. Recorded as a result, so that a sweep goes on."""


def storage_failure(error: OSError) -> str | None:
    """One message for a folder that is full or cannot be written. None for any other error."""
    if isinstance(error, shutil.Error) and isinstance(failures := error.args[0], list):  # copytree's, one a file
        _, place, why = failures[0]
    elif error.errno in _FULL + _UNWRITABLE + _NO_SUCH_PLACE:
        place, why = error.filename or "the output folder", error.strerror
    else:
        return None
    cure = "Free some space" if error.errno in _FULL else "Make it writable"
    return f"cannot use {place} ({why}). {cure}, or work in another folder"
