"""Typed settings, each declared once."""
