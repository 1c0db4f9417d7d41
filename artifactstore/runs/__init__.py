"""From a recipe to a sealed result: prepare, guardian, worker."""
