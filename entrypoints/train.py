"""`mlflow run . -e train`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
