"""Numbers as spreadsheets write them around the world."""

import re
from collections.abc import Iterable

_SIGN = r"[-+\u2212\u2013]"
_GAP = r"[ \xa0\u2007\u2009\u202f'\u2019\u02bc_]"
_CURRENCY = r"(?:[A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20c0]|CHF|EUR|USD|GBP|[kK]r\.?|Fr\.|z\u0142|K\u010d)"
_UNIT = r"(?:[%\u2030\xb0]|[^\W\d_])[^\s\d,]{0,5}(?:\s[^\s\w,])?"
_DIGITS = rf"\d{{1,3}}(?:{_GAP}\d{{3}})+(?:[.,]\d+)?|[.,]?\d(?:[\d.,]*\d)?"
_NUMBER = re.compile(
    rf"(?P<label>[A-Z][A-Za-z]{{0,2}}\.?\s)??(?P<before>{_SIGN}?\s*(?:{_CURRENCY}\s*)?{_SIGN}?)(?P<digits>{_DIGITS})"
    rf"(?P<power>[eE]{_SIGN}?\d+)?(?P<after>-?\s*(?:{_CURRENCY}|(?P<unit>{_UNIT}))?)"
)
# As accountants write a loss. Without a group or a currency in it, it may be a point: (1,5).
_BRACKETED = re.compile(rf"\((?=.*(?:{_CURRENCY}|\d(?:{_GAP}|\.)\d{{3}},|%))(.+)\)")
_THOUSANDS = r"[1-9]\d{{0,2}}(?:{0}\d{{3}})"
_BY_COMMAS = re.compile(_THOUSANDS.format(",") + r"+(?:\.\d+)?|[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")
_BY_DOTS = re.compile(_THOUSANDS.format(r"\.") + r"(?:(?:\.\d{3})+(?:,\d+)?|,\d+)")
_DOT_OR_THOUSANDS = re.compile(_THOUSANDS.format(r"\."))
_LONGEST = 60
# Full-width characters, and the digits and marks of Arabic and Persian.
_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x66B: ord("."), 0x66C: ord("'")}
_ASCII |= {zero + digit: ord("0") + digit for zero in (0x660, 0x6F0) for digit in range(10)}


def _match(cell: str) -> re.Match[str] | None:
    if len(cell) > _LONGEST:
        return None
    bracketed = _BRACKETED.fullmatch(text := cell.translate(_ASCII).strip())
    return _NUMBER.fullmatch(f"-{bracketed[1]}" if bracketed else text)


def has_decimal_comma(cell: str) -> bool:
    """Whether it is a number with a comma that could be its decimal mark."""
    found = _match(cell) if "," in cell or "\uff0c" in cell else None
    return bool(found and re.fullmatch(r"[^,]*,\d+", found["digits"]))


def ambiguity(cell: str) -> str:
    """What is in doubt about a number that could be read in two ways, and the remedy."""
    if cell.lstrip().startswith("(") and not has_decimal_comma(cell):
        return f"the brackets in {cell} could mean a minus; write numbers as in -1234.5"
    mark, more = ("comma", "") if "," in cell else ("dot", ", or save the file as JSONL")
    return (
        f"the {mark} in {cell} could mean decimals or thousands; write numbers as in 1234.5{more}"
    )


def unclear_number(
    cells: Iterable[tuple[int, str]], comma_is_decimal: bool
) -> tuple[int, str] | None:
    """Of a column that has only numbers: one that could be read in two ways, and its line.

    1.250 is such a number where commas are the decimal marks, unless another shows that dots are.
    """
    unclear = three_digits = None
    dot_is_decimal = False
    for line, cell in cells:
        is_bracketed = bool(re.fullmatch(r"\s*\(\d[\d.]*\)\s*|\(\d+(,\d{3})+\.\d+\)", cell))
        if not (found := _match(cell.strip("() ") if is_bracketed else cell)):
            return None
        digits = found["digits"]
        if _DOT_OR_THOUSANDS.fullmatch(digits.replace(",", ".")):
            three_digits = three_digits or (line, cell)
        elif _BY_DOTS.fullmatch(digits):
            comma_is_decimal = True
        elif has_decimal_comma(cell):
            unclear = unclear or (line, cell)
        else:
            dot_is_decimal |= "." in digits
        unclear = unclear or ((line, cell) if is_bracketed else None)
    return unclear or (three_digits if comma_is_decimal and not dot_is_decimal else None)


def plain_number(cell: str) -> str:
    """Such as -1 250 € or 1.250.000 in plain digits. Any other text is returned as it is."""
    if not (found := _match(cell)) or found["label"] or (found["unit"] or "%") != "%":
        return cell
    digits = found["digits"]
    if _BY_DOTS.fullmatch(digits) or re.search(_GAP, digits):
        digits = re.sub(r"\." if _BY_DOTS.fullmatch(digits) else _GAP, "", digits).replace(",", ".")
    elif "," in digits and not _BY_COMMAS.fullmatch(digits):
        return cell
    minus = "-" if re.search("[-\u2212\u2013]", found["before"] + found["after"]) else ""
    power = re.sub("[\u2212\u2013]", "-", found["power"] or "")
    return f"{minus}{digits}{power}{found['unit'] or ''}"
