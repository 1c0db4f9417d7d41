"""The offline check of a result's whole chain, as a list of named steps."""
