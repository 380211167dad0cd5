"""`mlflow run . -e search`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["search", *sys.argv[1:]])
