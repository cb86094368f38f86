"""`python -m nanhunt_app` is the `nanhunt` command."""

from nanhunt_app.cli import main

if __name__ == "__main__":
    main()
