"""Built-in rewards, plugins and the scorer that calls them."""
