"""artstore beside its peers, measured in one run. Each module has `run(work, scale)`; see docs/benchmarks.md."""
