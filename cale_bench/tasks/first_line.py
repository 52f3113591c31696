"""The stop pattern and the answer extraction of tasks whose answer is the output's first line."""


def get_line_end_pattern(skip_leading_newlines: bool) -> str:
    """Return the regular expression that matches once the answer's line is complete."""
    return r"\S[^\n]*\n" if skip_leading_newlines else "\n"


def extract_first_line(output: str, skip_leading_newlines: bool) -> str:
    text = output.lstrip() if skip_leading_newlines else output
    return text.partition("\n")[0].strip()
