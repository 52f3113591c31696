"""Normalises text in any script, and splits it into the tokens that `unicode_text` compares."""

import unicodedata
from functools import lru_cache

import regex

from cale_bench.metrics.text import TEXT_CACHE_SIZE

# These scripts have no spaces between words (Korean has none before a particle), so each letter is a token.
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED_LETTER = r"[[\p{L}\p{Nl}]&&[" + "".join(rf"\p{{scx={name}}}" for name in _UNSPACED_SCRIPTS) + "]]"
_LETTER = rf"[[\p{{L}}\p{{Nl}}]--{_UNSPACED_LETTER}]"
_WORD_CHARACTER = rf"[{_LETTER}\p{{M}}0-9]"
_UNITS = "[kcmn]?m|[km]g|g|m?l|ms|h|min|[ap]m|mph|ft|lbs?|oz|[kmgt]b|[kmg]?hz|[km]?wh?"

# NFKC would turn these into other text: an acute accent into a space, and a trademark sign into "TM".
_BEFORE_NFKC = str.maketrans(
    {"\u00b4": "'", "\u00ba": "\u00b0", "\u2122": "", "\u00ae": "", "\u00a9": ""}
    | {"\uff0c": ", "}  # a full-width comma is never a decimal comma
)
_AFTER_NFKC = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bb\u02bc\u2032`", "'")
    | dict.fromkeys("\u2010\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2044\u2215", "/")
    | {"\u066b": ".", "\u066c": ",", "\u066a": "%", "\u266f": "#", "&": " and "}
)
_ZERO_WIDTH_SPACE = "\u200b"
_INVISIBLE = regex.compile(
    rf"[\p{{Default_Ignorable_Code_Point}}--{_ZERO_WIDTH_SPACE}]|(?<=i)\u0307", regex.V1
)
_MIXED_FRACTION = regex.compile(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])")
_SUPERSCRIPT_EXPONENT = regex.compile(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070\u2074-\u207b])")
_NON_ASCII_DIGIT = regex.compile(r"[\d--[0-9]]", regex.V1)

# The characters that `join_compounds` removes.
_CONNECTOR = regex.compile(
    rf"""
    {_ZERO_WIDTH_SPACE}
    | (?<={_LETTER}) [-.'] (?={_LETTER})         # e-mail, U.S., O'Brien
    | (?<={_LETTER}) (?<![0-9]e) - (?=[0-9])     # COVID-19, but not 1e-5
    | (?<=\b[0-9]{{1,3}}) [ ] (?=[0-9]{{3}}\b)   # 1 000
    | (?<=[0-9]) [ '] (?={_LETTER}\b)             # 5 V, 1990's
    """,
    regex.V1 | regex.VERBOSE,
)
# A minus sign. After a word, a number or a number's unit, "-" is a hyphen instead.
_MINUS = rf"(?<![{_WORD_CHARACTER})\]%\u00b0-]|[0-9]{_UNSPACED_LETTER})-"
_TOKEN = regex.compile(
    rf"""
    (?P<sign>{_MINUS})?
    (?P<currency>\p{{Sc}})?
    (?P<number>
        [1-9][0-9]{{0,2}} (?:,[0-9]{{2,3}}){{0,8}} ,[0-9]{{3}} (?![0-9]) (?P<grouped>) (?:\.[0-9]+)?
        | (?<![0-9],) [0-9]++ , (?![0-9]{{4}}\b) [0-9]++ (?!,[0-9]|[)\]])  # a decimal comma, not a list
        | (?<![0-9]/) [0-9]++ / [0-9]++ (?![/.][0-9])                # a fraction, but not a date
        | [0-9]++ (?:[.:][0-9]++)*
        | (?<![\w.]) \.[0-9]+
    )
    (?P<suffix> e-[0-9]+ | (?!(?:{_UNITS})\b) {_WORD_CHARACTER}* )?  # 8th and 3D, but 5km is two tokens
    | {_MINUS} (?: [\u221a\u221e] | {_LETTER}\b )                    # a negated root, infinity or variable
    | (?<=[{_WORD_CHARACTER})]) (?: \*(?=[{_WORD_CHARACTER}(]) | \ \K\*(?=\ ) )  # a product, not emphasis
    | \b(?:[ld]|qu)'(?={_LETTER})                                    # an elided article: l'Italie
    | (?<={_WORD_CHARACTER})'s\b
    | (?P<word>
        {_LETTER} (?: {_WORD_CHARACTER} | '(?!s\b)(?={_LETTER}) )*
        (?: [+\#]++(?!{_LETTER}) | (?<=\b{_LETTER}{{1,2}}) - (?![{_WORD_CHARACTER}-]) )?  # C++, C#, AB-
    )
    | {_UNSPACED_LETTER} \p{{M}}*
    | (?! \+(?<![0-9]\ ?\+)[0-9] ) [\p{{S}}\p{{No}}%\u2030@]  # a symbol, other than a number's plus sign
    """,
    regex.V1 | regex.VERBOSE,
)
_DECIMAL = regex.compile(r"([0-9]*)\.([0-9]+)")


def fold_text(text: str) -> str:
    """Remove the differences of case, character width, digit script and typography."""
    text = _SUPERSCRIPT_EXPONENT.sub("^", _MIXED_FRACTION.sub(" ", text.translate(_BEFORE_NFKC)))
    text = unicodedata.normalize("NFKC", text).casefold().translate(_AFTER_NFKC)
    return _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), _INVISIBLE.sub("", text))


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def split_tokens(text: str, join_compounds: bool) -> tuple[str, ...]:
    """Return the words, numbers and symbols of `text`, without its punctuation.

    "e-mail" gives the token "email" with `join_compounds`, and otherwise "e" and "mail".
    """
    text = fold_text(text)
    if join_compounds:
        text = _CONNECTOR.sub("", text)
    tokens = []
    for match in _TOKEN.finditer(text):
        if match["number"]:
            if match["currency"]:
                tokens.append(match["currency"])
            number = _normalize_number(match["number"], is_grouped=match["grouped"] is not None)
            tokens.append((match["sign"] or "") + number + (match["suffix"] or ""))
        elif match["word"]:
            tokens.append(match["word"].replace("'", ""))
        else:
            tokens.append(match[0])
    return tuple(tokens)


def _normalize_number(number: str, is_grouped: bool) -> str:
    """Return the canonical form of `number`: 1000.5 for 1,000.50, and 0.5 for .5 or 0,5.

    If `is_grouped`, its commas separate groups of digits. Otherwise a comma is the decimal separator.
    """
    number = number.replace(",", "" if is_grouped else ".")
    if decimal := _DECIMAL.fullmatch(number):
        return f"{decimal[1] or 0}.{decimal[2].rstrip('0')}".removesuffix(".")
    return number
