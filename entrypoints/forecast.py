"""`mlflow run . -e forecast`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["forecast", *sys.argv[1:]])
