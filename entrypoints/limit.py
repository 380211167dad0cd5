"""`mlflow run . -e limit`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["limit", *sys.argv[1:]])
