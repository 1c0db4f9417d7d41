"""A result as a page or a table."""
