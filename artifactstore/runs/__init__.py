"""From an approved spec to its sealed result: workers, their guardians, and the ledger that they share."""
