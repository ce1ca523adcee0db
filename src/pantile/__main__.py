"""`python -m pantile`."""

from pantile.tools.cli import main

if __name__ == "__main__":
    main()
