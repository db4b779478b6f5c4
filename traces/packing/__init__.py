"""Plans an offset for every block of a trace. Start with planner.py; docs/design/planner.md has an example."""
