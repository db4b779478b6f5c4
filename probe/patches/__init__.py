"""Answers the calls by which a script would change its allocator or disturb its trace."""
