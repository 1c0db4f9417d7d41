"""One module for each command. Each imports what is slow inside its body, so that `--help` stays quick."""
