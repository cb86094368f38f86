"""`python -m nanhunt_app` is the `nanhunt` command."""

from nanhunt_app.cli import main

main()
