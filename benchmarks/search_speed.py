"""Five default searches at s = 4, each with its own seeds and data. Arguments name further files to search."""

import sys
from pathlib import Path

import l96exp
from benchmarks.harness import enter_temporary_directory, measure_plain_keras, measure_process, print_table


def measure_search(epoch_seconds: float, *options: object) -> dict[str, object]:
    """Return the cost of a search, also in epochs of the plain Keras recipe, and its recommendation."""
    with enter_temporary_directory():
        cost = measure_process("l96exp", "search", *options)
        (sweep,) = l96exp.load_studies()[0].sweeps
    row = {"search": Path(str(options[-1])).name, "fits": len(sweep.trials)}
    return row | cost | {"epochs": cost["seconds"] / epoch_seconds} | sweep.compute_metrics()


if __name__ == "__main__":
    epoch_seconds = measure_plain_keras()["epoch"]
    rows = [measure_search(epoch_seconds, "--s", 4, "--seed", seed, "--data_seed", seed) for seed in range(5)]
    print_table(rows + [measure_search(epoch_seconds, "--data", Path(file).resolve()) for file in sys.argv[1:]])
    print(f"A plain Keras epoch took {epoch_seconds:.1f} s.")
