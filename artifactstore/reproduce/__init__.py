"""Checking somebody's result by running part of it, under a spec of the reader's own."""
