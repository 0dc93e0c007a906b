"""Built-in rewards, plugins, reward models, and the scorer that calls them."""
