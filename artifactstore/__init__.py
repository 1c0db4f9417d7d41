"""Where things live and who may run them."""
