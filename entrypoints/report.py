"""`mlflow run . -e report`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
