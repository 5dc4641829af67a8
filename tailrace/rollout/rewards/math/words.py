"""Telling words and units from products of letters."""

import re
import string

FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sin|cos|tan|cot|ln|log|exp"
"""Those that plain text writes without a backslash."""
_MATH_WORDS = "mod|modulo|choose|root|alpha|beta|gamma|delta|theta|lambda|sigma|phi|omega|infinity"
SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
QUALIFIER = re.compile(
    r"\b(?:or|not|no|never|if|unless|except|where|when|such|all|any|every|odd|even|least|most|"
    r"more than|less than|fewer than|greater|larger|smaller|between|wrong|incorrect|"
    r"factorial|halves|thirds|fourths|fifths|tenths|hundredths)\b",
    re.IGNORECASE,
)
"""Words that change what a number beside them says."""

_SPELLINGS = """
mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre;
nm nanometer; in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram;
lb pound; oz ounce; ml milliliter millilitre; l liter litre; gal gallon; ms millisecond;
s sec second; min minute; h hr hour; day; week; month; yr year; deg degree; rad radian; am; pm;
usd dollar; cent; mph; kph; hz hertz; khz; mhz; n newton; j joule; kj; w watt; kw; v volt;
k kelvin; c celsius; f fahrenheit; pa pascal; kpa; ev; kev; mev; mol mole; square sq squared;
cubic cu cubed
"""
UNITS = {each: names[0] for names in map(str.split, _SPELLINGS.split(";")) for each in names}
_SHORT_WORDS = frozenset(
    "am an as at be by do go he hi if in is it me mr ms my no of oh ok on or so to up us we".split()  # noqa: SIM905
)


def unit_of(word: str) -> str | None:
    """The one name of a known unit, however it is spelled."""
    word = word.lower()
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def is_word(letters: str) -> bool:
    """Whether it is prose or a unit, and no function or product such as `xy` or `abc`."""
    lower = letters.lower()
    if len(letters) < 2 or re.fullmatch(f"{FUNCTIONS}|{_MATH_WORDS}", lower):
        return False
    if lower in _SHORT_WORDS or unit_of(lower):
        return True
    is_product = len(letters) == 2 or lower in string.ascii_lowercase or lower.startswith("x")
    return not is_product and bool(re.search("[aeiouy]|s$", lower))
