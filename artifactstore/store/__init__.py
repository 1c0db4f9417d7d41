"""Blobs, manifests, names and lineage, kept in plain files."""
