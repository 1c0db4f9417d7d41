"""Keys, trust, approvals and the audit of a result's chain."""
