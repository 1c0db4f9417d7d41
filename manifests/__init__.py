"""What things are: digests, manifests, specs, approvals and run records, as frozen types that do no I/O."""
