"""Formats numbers for labels, overrides and messages."""


def format_number(value: float) -> str:
    """Return a short text that parses back to exactly `value`, such as "5" for 5.0."""
    text = f"{value:g}"
    return text if float(text) == value else repr(value)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return text such as "1 row" or "2,000 rows". `plural` defaults to `singular` with an "s"."""
    if count == 1:
        return f"1 {singular}"
    return f"{count:,} {plural or singular + 's'}"
