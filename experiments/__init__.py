"""The command line, the trial process, workloads and MLflow."""
