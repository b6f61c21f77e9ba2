"""`python run.py experiment=NAME [key=value ...]`: the same program as the installed `specdec`."""

from specdec.cli import main

if __name__ == "__main__":
    main()
