"""Layouts, the plan between two of them, and its executor."""
