"""Checks and renders a user's templates. Only {word} is a placeholder, so JSON and ${...} need no escapes."""

import re

from cale_bench.utils.errors import BenchError

# The settings that are templates, and the placeholders that each accepts.
TEMPLATE_PLACEHOLDERS = {
    "template": ("context", "question"),
    "template_no_context": ("question",),
    "system": (),
}
PLACEHOLDER_PATTERN = re.compile(r"(?<!\$)\{(?:(?P<name>\w+)|(?P<literal>\{\w+\}))\}")


def list_placeholders(template: str) -> list[str]:
    return [match["name"] for match in PLACEHOLDER_PATTERN.finditer(template) if match["name"]]


def check_placeholders(setting_name: str, template: object) -> None:
    """Raise BenchError if `template` is not a string, has an unknown placeholder, or lacks {question}."""
    if not isinstance(template, str):  # YAML reads a bare {question} as a mapping
        raise BenchError(f"dataset.{setting_name} must be text. In YAML, put it in quotes.")
    names = list_placeholders(template)
    allowed_names = TEMPLATE_PLACEHOLDERS[setting_name]
    for name in names:
        if name not in allowed_names:
            allowed_text = " and ".join(f"{{{allowed_name}}}" for allowed_name in allowed_names) or "none"
            raise BenchError(
                f"dataset.{setting_name} has the unknown placeholder {{{name}}}; it takes {allowed_text}. "
                f"For that text itself, write {{{{{name}}}}}."
            )
    if "question" in allowed_names and "question" not in names:
        raise BenchError(f"dataset.{setting_name} has no {{question}}. Put it where the question goes.")


def render_template(template: str, **values: str) -> str:
    """Substitute `values` in one pass, so that braces inside a value are not placeholders."""
    if "\n" not in template:  # a shell passes \n as two characters
        template = template.replace("\\n", "\n")
    return PLACEHOLDER_PATTERN.sub(lambda match: match["literal"] or values[match["name"]], template)
