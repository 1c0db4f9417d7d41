"""Matched NLL on any token table: planning, scoring and the summary. Importing any of it imports no torch."""
