"""Loads users' plugin files, and offers them the names that ms-swift's plugins import."""
