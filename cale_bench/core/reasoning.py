"""The tags that reasoning models put around their reasoning text."""

import re

_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
OPENING_TAG = re.compile(rf"<{_TAG_NAME}>|\[THINK\]")
CLOSING_TAG = re.compile(rf"</{_TAG_NAME}>|\[/THINK\]")
_OPEN_BLOCK = re.compile(rf"({OPENING_TAG.pattern})(\s*)\Z")
_CLOSED_BLOCK = re.compile(rf"(?:{CLOSING_TAG.pattern})\s*\Z")


def has_reasoning_tag(text: str) -> bool:
    return bool(OPENING_TAG.search(text) or CLOSING_TAG.search(text))


def ends_with_closed_block(text: str) -> bool:
    return bool(_CLOSED_BLOCK.search(text))


def get_reasoning_suffix(template: str, generation_prompt: str, reply_header: str) -> str:
    """Return the text that turns reasoning off after `generation_prompt`, or "" if it is off already.

    The result completes the empty block that Qwen3's template writes when thinking is off. `reply_header` is
    the text that `template` renders before an assistant message.
    """
    if match := _OPEN_BLOCK.search(generation_prompt):
        tag, whitespace = match.groups()
        missing_newline_count = 2 - whitespace.count("\n")
        closing_tag = f"{tag[0]}/{tag[1:]}"
        return "\n" * missing_newline_count + f"{closing_tag}\n\n"
    if ends_with_closed_block(generation_prompt) or ends_with_closed_block(reply_header):
        return ""
    # If the template handles reasoning tags but writes no block, the model would open a block itself.
    if match := CLOSING_TAG.search(template):
        closing_tag = match[0]
        opening_tag = closing_tag.replace("/", "")
        return f"{opening_tag}\n\n{closing_tag}\n\n"
    return ""
