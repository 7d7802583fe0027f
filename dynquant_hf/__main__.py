"""`python -m dynquant_hf`."""

import sys

from dynquant_hf_cli.app import main

if __name__ == "__main__":
    # __init__.py skipped its imports on the way here. A command that needs the package must get all of it.
    if not hasattr(sys.modules["dynquant_hf"], "DynQuantConfig"):
        del sys.modules["dynquant_hf"]
    main()
