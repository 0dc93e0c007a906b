"""The choice of layout and of memory sizes."""
