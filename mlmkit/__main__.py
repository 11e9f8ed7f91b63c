"""Entry point of `python -m mlmkit` and `accelerate launch mlmkit`."""

import os
import sys

if __name__ == "__main__":
    if not __package__:
        # Run as a folder: make this copy importable, and keep its modules from shadowing libraries.
        sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))  # noqa: PTH100, PTH120

    from mlmkit.cli import main

    main()
