"""Makes a result from what the probe recorded: peaks, verdicts, and the wording of its findings."""
