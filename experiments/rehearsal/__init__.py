"""Runs a job over a copy-on-write view of the file system, then lands what may land. See docs/your-files.md."""

from .rehearsal import Rehearsal, is_protected

__all__ = ["Rehearsal", "is_protected"]
