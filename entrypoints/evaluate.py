"""`mlflow run . -e evaluate`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
