"""The parent's steps for one trial: dry run, measured run, uncapped rerun and budget search.

Each stage is a generator that starts a worker process and yields while it runs, so one thread drives many trials.
"""
