"""Runs a job so that nothing leaves it: no change to a file, and no write to a server.

See docs/design/your-files.md.
"""
