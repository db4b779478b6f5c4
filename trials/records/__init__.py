"""The files through which the parent and its workers talk, and that users keep. Both sides import these."""
