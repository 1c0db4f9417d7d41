"""Users' files into rows, and rows into the token table."""
