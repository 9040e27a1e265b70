"""From settings and tables to a `Fit`."""
