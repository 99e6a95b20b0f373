"""The plugin base classes, the contexts that plugins receive, and the plugin registry."""
