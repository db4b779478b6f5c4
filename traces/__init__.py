"""Allocation traces and what they show."""
