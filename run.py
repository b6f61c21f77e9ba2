"""`python run.py experiment=NAME [key=value ...]`. Installed, this program is `specdec`."""

import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if not (find_spec("hydra") and find_spec("torch")):
        sys.exit("This Python lacks specdec's dependencies. Run `make install`, then `source .venv/bin/activate`.")
    from specdec.cli import main

    main()
