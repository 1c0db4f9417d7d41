"""A first run that needs no network, no data and no set-up."""
