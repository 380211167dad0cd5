"""`mlflow run . -e bursts`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["bursts", *sys.argv[1:]])
