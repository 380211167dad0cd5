"""The parameters of the reader in l96exp.io."""

from typing import Literal

from pydantic import Field

from l96exp.parameters.base import ParameterGroup


class ReaderOptions(ParameterGroup):
    """Reading your own data"""

    columns: str | None = Field(None, description="The channels to use, as `a,b,c` (default: all numeric)")
    time_column: str | None = Field(
        None, description="The time column, its parts as `Yr,Mo,Dy`, or `none` (default: detected)"
    )
    series_column: str | None = Field(
        None, description="The column or axis that identifies the series, or `none` for one series"
    )
    variable: str | None = Field(None, description="The array or sheet to read from a file that holds several")
    date_format: str | None = Field(None, description="Format of ambiguous dates, such as `%d/%m/%Y`, or `excel`")
    decimal: Literal["point", "comma"] | None = Field(None, description="Decimal mark of ambiguous numbers")
    missing: str | None = Field(
        None, description="The numbers or words that mark missing cells, such as `-999` or `-99,***`, or `none`"
    )
