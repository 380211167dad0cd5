"""File formats. Each is a module whose `read_table(path, request)` returns a `Table`, and an entry in `FORMATS`."""

import importlib
from pathlib import Path

from l96exp.errors import UserError
from l96exp.io.table import MAX_FILE_BYTES, ReadRequest, Table, check_byte_count

# The suffixes of each module. A file with any other suffix is read as text, which may be compressed.
FORMATS = {
    "numpy_files": (".npy", ".npz"),
    "parquet": (".parquet", ".pq"),
    "netcdf": (".nc", ".nc4", ".cdf", ".netcdf"),
    "spreadsheet": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "matlab": (".mat",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5"),
}
_UNSUPPORTED_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".json", ".rds", ".rdata", ".tar", ".tgz", ".7z")
_EXTRAS = {"xarray": "netcdf", "netCDF4": "netcdf", "h5py": "formats", "python_calamine": "formats"}


def read_file(path: Path, request: ReadRequest) -> Table:
    """Read the file in the format that its suffix selects. Any failure to parse it raises `UserError`."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UserError(f"data must be an existing file; got {path}. Check the path.")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"Cannot read {suffix} files; got {path.name}. Save it as CSV, NPY or Parquet.")
    check_byte_count(path.stat().st_size, MAX_FILE_BYTES, path.name)
    module = next((name for name, suffixes in FORMATS.items() if suffix in suffixes), "text")
    try:
        return importlib.import_module(f"{__name__}.{module}").read_table(path, request)
    except UserError:
        raise
    except ImportError as error:
        if error.name not in _EXTRAS:
            raise
        raise UserError(f'{suffix} files need {error.name}. Run pip install ".[{_EXTRAS[error.name]}]".') from None
    except UnicodeDecodeError:
        raise UserError(f"{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except Exception as error:  # each library has its own exception types for a corrupt file
        raise UserError(f"Cannot read {path.name}: {str(error).strip().rstrip('.')}. Save the file again.") from None
