"""Making room in a store: `pack` keeps weights in fewer bytes, and `prune` gives them up."""
