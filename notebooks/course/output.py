"""What a cell shows: HTML where there is a browser, and text where there is not."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Output:
    text: str
    html: str | None = None

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str | None:
        return self.html
