"""The parent's steps for one trial. A stage takes the runs so far, starts others, and returns them.

Each stage is a generator that yields while its worker process runs, so one thread drives many trials.
"""
