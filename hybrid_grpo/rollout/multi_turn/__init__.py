"""Episodes of several turns, led by a plugin's scheduler."""
