"""`python -m artifactstore` is the `artstore` command."""

from artifactstore.cli.main import main

main()
