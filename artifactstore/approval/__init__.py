"""Keys, trust and approvals."""
