"""`mlflow run . -e generate_data`."""

import sys

from l96exp.cli import main

if __name__ == "__main__":
    main(["generate_data", *sys.argv[1:]])
