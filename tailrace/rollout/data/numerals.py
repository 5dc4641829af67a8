"""Numbers as spreadsheets write them around the world."""

import re
from collections.abc import Iterable

_SIGN = r"[-+\u2212\u2013]"
_GAP = r"[ \xa0\u2007\u2009\u202f'\u2019\u02bc_]"
_CURRENCY = r"(?:[A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20c0]|CHF|EUR|USD|GBP|[kK]r\.?|Fr\.|z\u0142|K\u010d)"
_UNIT = r"(?:[%\u2030\xb0]|[^\W\d_])[^\s\d,]{0,5}"
_DIGITS = rf"\d{{1,3}}(?:{_GAP}\d{{3}})+(?:[.,]\d+)?|[.,]?\d(?:[\d.,]*\d)?"
_NUMBER = re.compile(
    rf"(?P<before>{_SIGN}?\s*(?:{_CURRENCY}\s*)?{_SIGN}?)(?P<digits>{_DIGITS})"
    rf"(?P<power>[eE]{_SIGN}?\d+)?(?P<after>-?\s*(?:{_CURRENCY}|(?P<unit>{_UNIT}))?)"
)
# As accountants write a loss. Without a group or a currency in it, it may be a point: (1,5).
_BRACKETED = re.compile(rf"\((?=.*(?:{_CURRENCY}|\d(?:{_GAP}|\.)\d{{3}},|%))(.+)\)")
_THOUSANDS = r"[1-9]\d{{0,2}}(?:{0}\d{{3}})"
_BY_COMMAS = re.compile(_THOUSANDS.format(",") + r"+(?:\.\d+)?|[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?")
_BY_DOTS = re.compile(_THOUSANDS.format(r"\.") + r"(?:(?:\.\d{3})+(?:,\d+)?|,\d+)")
_DOT_OR_THOUSANDS = re.compile(_THOUSANDS.format(r"\."))
_LONGEST = 60


def _match(cell: str) -> re.Match[str] | None:
    if len(cell) > _LONGEST:
        return None
    bracketed = _BRACKETED.fullmatch(cell.strip())
    return _NUMBER.fullmatch(f"-{bracketed[1]}" if bracketed else cell.strip())


def has_decimal_comma(cell: str) -> bool:
    """Whether it is a number with a comma that could be its decimal mark."""
    found = _match(cell) if "," in cell else None
    return bool(found and re.fullmatch(r"[^,]*,\d+", found["digits"]))


def unclear_number(
    cells: Iterable[tuple[int, str]], comma_is_decimal: bool
) -> tuple[int, str] | None:
    """Of a column that has only numbers: the first that readers would differ on, and its line.

    Where a comma is the usual decimal mark that is such as 1.250, unless another number shows that
    dots are decimal marks here. Elsewhere it is such as 12,5.
    """
    first = None
    for line, cell in cells:
        if not (found := _match(cell)):
            return None
        digits = found["digits"]
        if comma_is_decimal:
            is_unclear = bool(_DOT_OR_THOUSANDS.fullmatch(digits))
            if not is_unclear and digits.count(".") == 1:
                return None
        else:
            is_clear = _BY_COMMAS.fullmatch(digits) or _BY_DOTS.fullmatch(digits)
            is_unclear = has_decimal_comma(cell) and not is_clear
        first = first or ((line, cell) if is_unclear else None)
    return first


def plain_number(cell: str) -> str:
    """Such as -1 250 € or 1.250.000 in plain digits. Any other text is returned as it is."""
    if not (found := _match(cell)) or (found["unit"] or "%") != "%":
        return cell
    digits = found["digits"]
    if _BY_DOTS.fullmatch(digits) or re.search(_GAP, digits):
        digits = re.sub(r"\." if _BY_DOTS.fullmatch(digits) else _GAP, "", digits).replace(",", ".")
    elif "," in digits and not _BY_COMMAS.fullmatch(digits):
        return cell
    minus = "-" if re.search("[-\u2212\u2013]", found["before"] + found["after"]) else ""
    power = re.sub("[\u2212\u2013]", "-", found["power"] or "")
    return f"{minus}{digits}{power}{found['unit'] or ''}"
