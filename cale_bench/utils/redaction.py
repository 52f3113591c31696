"""Redacts access tokens and passwords from printed and stored text."""

import os
import re
from typing import Any, TextIO

REDACTION_MARKER = "***"
PROMPT_SETTINGS = ("template", "template_no_context", "system")
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
MIN_TOKEN_LENGTH = 16  # a placeholder such as HF_TOKEN=none would match ordinary words
ACCESS_TOKEN_LENGTH = 34  # excluding the prefix
MAX_PATH_LENGTH = 4096
# The form in which an HTTP client quotes an Authorization header that it rejects.
BEARER_HEADER = re.compile(r"""(b'Bearer )[^'"\n]+(?=')""", re.IGNORECASE)
# pathlib reduces a URL's two slashes to one.
URL_USERINFO = re.compile(
    r"""(://|(?:https?|ftps?|socks5h?):/|:/(?=[^\s/"\\@:]*:))[^\s/"\\]+(?=@)""", re.IGNORECASE
)
URL_QUERY = re.compile(r"""\?[^\s'"\\]+""")
SECRET_PARAMETER = re.compile(r"([?&][\w-]*(?:token|signature)=)[^&]+", re.IGNORECASE)
# The hub's OAuth tokens and JWTs, then its user access tokens and legacy organisation tokens.
OAUTH_TOKEN = re.compile(r"\bhf_(?:(?:oauth|jwt)_eyJ[\w.-]+|oauth_[A-Za-z0-9]{30}[\w.-]*)")
ACCESS_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:hf_|api_org_)(?P<body>[A-Za-z0-9]{{{ACCESS_TOKEN_LENGTH},}})")
WORD_SEPARATOR = re.compile(r"""[\0\s'"`=,()\[\]]""")


def redact_secrets(text: str) -> str:
    """Replace each credential in `text` with REDACTION_MARKER. Keep names and paths that resemble one."""
    for variable in TOKEN_VARIABLES:  # a mirror's token may have any format
        token = os.environ.get(variable, "").strip()
        if len(token) >= MIN_TOKEN_LENGTH:
            text = text.replace(token, REDACTION_MARKER)
    text = BEARER_HEADER.sub(rf"\1{REDACTION_MARKER}", text)
    text = URL_USERINFO.sub(rf"\1{REDACTION_MARKER}", text)
    text = URL_QUERY.sub(_redact_query, text)
    text = OAUTH_TOKEN.sub(REDACTION_MARKER, text)
    return ACCESS_TOKEN.sub(_redact_access_token, text)


def _redact_query(match: re.Match[str]) -> str:
    """Redact the secret parameters of a URL query, unless the text is the path of an existing file."""
    query = SECRET_PARAMETER.sub(rf"\1{REDACTION_MARKER}", match[0])
    if query != match[0] and os.path.lexists(_get_word_prefix(match) + match[0]):
        return match[0]
    return query


def _redact_access_token(match: re.Match[str]) -> str:
    """Redact `match` if it looks random, or if it is a separate word whose body has ACCESS_TOKEN_LENGTH.

    The path of an existing file is never redacted.
    """
    prefix = _get_word_prefix(match)
    following_text = match.string[match.end() : match.end() + MAX_PATH_LENGTH]
    suffix = WORD_SEPARATOR.split(following_text, maxsplit=1)[0].rstrip(".:;")
    path = prefix + match[0] + suffix.partition("/")[0]
    if os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111 - Path.expanduser raises for an unknown user
        return match[0]
    is_part_of_name = prefix.endswith(("/", "_", "-")) or suffix.startswith(("/", "_", "-", "."))
    has_token_format = len(match["body"]) == ACCESS_TOKEN_LENGTH and (not is_part_of_name or "://" in prefix)
    return REDACTION_MARKER if has_token_format or _is_random(match["body"]) else match[0]


def _get_word_prefix(match: re.Match[str]) -> str:
    """Return the text between the last WORD_SEPARATOR before `match` and `match`."""
    preceding_text = match.string[max(0, match.start() - MAX_PATH_LENGTH) : match.start()]
    return WORD_SEPARATOR.split(preceding_text)[-1]


def _is_random(text: str) -> bool:
    """Return whether upper case and lower case each make up over a quarter of the letters in `text`.

    On average, half of a token's letters are upper case. Even in a CamelCase name, under a quarter are.
    """
    upper_count = sum(map(str.isupper, text))
    lower_count = sum(map(str.islower, text))
    return min(upper_count, lower_count) > (upper_count + lower_count) / 4


def redact_record(value: Any, key: str = "") -> Any:
    """Return a copy of the JSON-like `value` with its strings redacted. `key` is its key in its parent.

    The values of PROMPT_SETTINGS are kept, because the samples contain them and `answer` reuses them.
    """
    if isinstance(value, dict):
        return {
            redact_secrets(str(item_key)): redact_record(item, str(item_key))
            for item_key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_record(item) for item in value]
    if isinstance(value, str) and key.removeprefix("dataset.") not in PROMPT_SETTINGS:
        return redact_secrets(value)
    return value


class RedactedStream:
    """Wraps a stream and redacts each write. It wraps stderr, where libraries log the URLs of requests."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(redact_secrets(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
