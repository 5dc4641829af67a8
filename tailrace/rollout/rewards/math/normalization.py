"""Normalizes an answer's spelling, and splits its value from its unit, base and choice letter.

Also tells words and units from products of letters.
"""

import re
import string
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sin|cos|tan|cot|ln|log|exp"
"""The LaTeX commands that plain text writes without a backslash."""
_MATH_WORDS = "mod|modulo|choose|root|alpha|beta|gamma|delta|theta|lambda|sigma|phi|omega|infinity"
SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
QUALIFIER = re.compile(
    r"\b(?:or|not|no|never|if|unless|except|where|when|such|all|any|every|odd|even|least|most|"
    r"more than|less than|fewer than|greater|larger|smaller|between|wrong|incorrect|"
    r"factorial|halves|thirds|fourths|fifths|tenths|hundredths)\b",
    re.IGNORECASE,
)
"""Words that change the meaning of a number next to them."""

_UNIT_SPELLINGS = """
mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre;
nm nanometer; in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram;
lb pound; oz ounce; ml milliliter millilitre; l liter litre; gal gallon; ms millisecond;
s sec second; min minute; h hr hour; day; week; month; yr year; deg degree; rad radian; am; pm;
usd dollar; cent; mph; kph; hz hertz; khz; mhz; n newton; j joule; kj; w watt; kw; v volt;
k kelvin; c celsius; f fahrenheit; pa pascal; kpa; ev; kev; mev; mol mole; square sq squared;
cubic cu cubed
"""
_UNITS = {each: names[0] for names in map(str.split, _UNIT_SPELLINGS.split(";")) for each in names}
_SHORT_WORDS = frozenset(
    "am an as at be by do go he hi if in is it me mr ms my no of oh ok on or so to up us we".split()  # noqa: SIM905
)

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}·⋅", r"\times "),
        **dict.fromkeys("€£¥₹", ""),
        **{"÷": "/", "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ ", "±": r"\pm ", "~": " "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "\N{UNION}": r"\cup "},
        **{"√": " sqrt ", "∈": r"\in ", "∅": r"\emptyset "},
    }
)
_SPELLINGS = {
    r"(?<!\\)\\[()\[\]$]|\$|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])": "",
    r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))|(?<!\\)\\!": "",
    r"(?<!\\)\\[,;:\s]|\\q?quad\b": " ",
    r"\\\\\[[\d.]+[a-z]{2}\]": r"\\\\",
    r"\\[dtc]frac": r"\\frac",
    r"\\[dt]binom": r"\\binom",
    r"\A\s*\\\{\s*[a-z]\s*(?:\||\\mid\b|:)(.*)\\\}\s*\Z": r"\1",
    r"\\varnothing": r"\\emptyset",
    r"\\([lg]e)q(?:slant)?(?![a-z])": r"\\\1 ",
    r"<=": r"\\le ",
    r">=": r"\\ge ",
    r"\*\*": "^",
    r"(?<=\d)/(?=(?:hour|day|week|month|year)\b)": " per ",
    r"(?i)\b([ap])\.m\b\.?": r"\1m",
    r"\\(?:text(?:bf|it|rm|normal)|mbox|mathrm)\s*\{": r"\\text{",
    r"\{\s*\\rm\b": r"\\text{",
    r"(?<=\d)\^?\{?(?:\\text\{)?(?:st|nd|rd|th)\}{0,2}\s*\Z": "",
    r"\\(?:mathbf|mathit|boldsymbol|boxed)\{((?:[^{}]|\{[^{}]*\})*)\}": r"\1",
    r"\\text\{\s*([abeixyz]?|\\pi|[-(]?\d[^{}]*|\(?[A-J]\)[^{}]*|\\?%)\s*\}": r"\1",
    r"\A\s*\\text\{([^{}]*)\}[\s.]*\Z": r"\1",
    r"(?:,\s*)?(?:\\text\{\s*,?\s*(?:or|and)\s*\}|\s(?:or|and)\s)": ", ",
    rf"(?<![\\a-zA-Z{{])({_FUNCTIONS})(?![a-zA-Z])": r"\\\1",
    r"\\sqrt\s+(\d[\d.]*)": r"\\sqrt{\1}",
    r"\\sqrt\s*\(((?:[^()]|\([^()]*\))*)\)": r"\\sqrt{\1}",
    r"\^\s*(-?\d+(?:\.\d+)?)(?=\s*(?:[^\d\s]|\Z))": r"^{\1}",
    r"\s*(?:\\text\{\s*percent\s*\}|\bpercent\b|\\%)": "%",
    r"\s+": " ",
    r"\A ?(?:\\approx|=)|(?<!\.)\. ?\Z": "",
}
_DEGREE = r"\s*(?:\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree)"
_ARITHMETIC = {
    # Removes the commas if there are no brackets and each comma could separate thousands.
    r"\A(?:[^,(\[\\]|\\[^{]|(?<=\d)(?<!\d{4}),(?=\d{3}(?!\d)))*+\Z": lambda found: found[0].replace(
        ",", ""
    ),
    r"(?<=\d) ?[xX] ?(?=10\^)": r"\\times ",
    r"(?<![\d.,])\d{1,3}(?: \d{3})+(?!\d)": lambda found: found[0].replace(" ", ""),
    r"(?<![\w.])(\d*\.?\d+)[eE]\+?(-?)0*(\d+)": r"{\1\\times 10^{\2\3}}",
    r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}": lambda found: _repeating(*found.groups()),
    r"(?<![\d.^_])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"\\frac ?(\d) ?(\d)": r"\\frac{\1}{\2}",
    r"(\\log_\d) ?(?=\d)": lambda found: f"\\log_{{{found[1][-1]}}}",
    # The parser would add these, as if they were the parts of a mixed number.
    r"((?<![\w^.])\d+|\)|\\binom\{\w+\}\{\w+\}) ?(?=\(|\{|\\binom)": r"\1\\cdot ",
    r"(\)|\\binom\{\w+\}\{\w+\}) ?(?=\d|\\frac)": r"\1\\cdot ",
}
_BASES = "two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMERAL = re.compile(
    r"(?<![\w\\.])(?:\((?=\w+\)))?(\d[\dA-F]*(?:\.[\dA-F]+)?|[A-F][\dA-F]+)\)?"
    r"(?:_ ?(?:(\d+)|\{ ?\(?(?:\\text\{)? ?(\w+) ?\}?\)? ?\})"
    r"| ?\(?(?:\\text\{)? ?\(?(?:in )?base[ }]*(\d+)\)?\}?)"
)
_LABEL_PART = (
    r"(?:\\text\{(?:[^{},]|\{-?\d\})*\}|\\(?:mu|Omega)\b|(?<![\\a-zA-Z])[A-Za-z]{2,}\b\.?)"
)
_LABEL = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=[a-z])(?= ?\\text))"
    rf" ?({_LABEL_PART}(?:{_LABEL_PART}|\^\{{-?\d\}}|\\cdot|/[a-z]\b|[ /])*+)(?=[,;)]|\Z)"
)


@dataclass(frozen=True, slots=True)
class Answer:
    """One answer in a standard spelling, split into its value and what is written around it."""

    text: str
    """The whole answer."""
    latex: str
    """The value alone."""
    labels: frozenset[str]
    """The words of its unit, or of what it counts."""
    base: str | None
    is_percent: bool
    choice: str | None
    """A letter before the value, as in "(B) 12"."""

    @property
    def words(self) -> str:
        """The answer in lower case and without markup, for comparing it as text."""
        plain = re.sub(r"\\text\{([^{}]*)\}", r" \1 ", self.text)
        return " ".join(plain.casefold().split()).strip("\"'.! ")


def normalize(answer: str) -> Answer:
    text = latex = _respell(answer)
    letter = re.fullmatch(r"(?:(?i:option|choice) )?(?:\(?([A-J])\)|([A-J])(?:[.:] |\Z))(.*)", text)
    choice = None
    if letter and not re.match(r" ?[-+*/^(,=]\D| ?\(?[A-J]\b", letter[3]):
        choice = letter[1] or letter[2]
        latex = letter[3].lstrip(" .:") or choice
    latex, base = _without_base(latex)
    latex = re.sub(rf"(\\(?:sin|cos|tan|cot|sec|csc) ?)\(?([\d.]+){_DEGREE}\)?", _radians, latex)
    latex, labels = _without_labels(re.sub(rf"{_DEGREE}(?: ?([CF])\b)?", r"\\text{deg \1}", latex))
    if is_percent := latex.endswith("%") and re.split(r"=(?=[^,]*\Z)", latex)[-1].count("%") == 1:
        latex = latex[:-1]
    for pattern, replacement in _ARITHMETIC.items():
        latex = re.sub(pattern, replacement, latex.strip())  # type: ignore[call-overload]
    return Answer(text, latex.strip(), labels, base, is_percent, choice)


def _respell(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: _fraction(unicodedata.numeric(found[0])), text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _fraction(value: float) -> str:
    exact = Fraction(value).limit_denominator(10)
    return rf"\frac{{{exact.numerator}}}{{{exact.denominator}}}"


def _repeating(whole: str, once: str, period: str) -> str:
    """A repeating decimal as a fraction. `once` is the digits between the point and `period`."""
    numerator = int(whole + once + period) - int(whole + once or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(once)}}}"


def _radians(angle: re.Match[str]) -> str:
    return rf"{angle[1]}(\frac{{{angle[2]}\pi}}{{180}})"


def _without_base(latex: str) -> tuple[str, str | None]:
    """Splits off a numeral's base. In an expression it becomes a symbol, or it would be lost."""

    def base_of(numeral: re.Match[str]) -> str:
        name = numeral[2] or numeral[3] or numeral[4]
        return str(_BASES.index(name) + 2) if name in _BASES else name

    sign = "-" * latex.startswith("-")
    if numeral := _NUMERAL.fullmatch(latex.removeprefix(sign)):
        return sign + numeral[1], base_of(numeral)
    return _NUMERAL.sub(lambda each: rf"\text{{{each[1]}base{base_of(each)}}}", latex), None


def _without_labels(latex: str) -> tuple[str, frozenset[str]]:
    """Splits off units and counted nouns. A word such as million becomes a factor."""
    labels: set[str] = set()

    def remove(label: re.Match[str]) -> str:
        plain = re.sub(r"\\text|\\cdot", "", label[1])
        words = re.findall("[A-Za-z]+", plain)
        if label[0].startswith(" "):
            is_label = all(unit_of(each) or (is_word(each) and len(each) > 2) for each in words)
        else:  # 2mg may be a weight, or twice a mass times g.
            is_label = bool(words) and words[0] in ("cm", "mm", "km", "kg", "am", "pm", "ml", "ft")
        is_label |= "\\text" in label[1] or plain == "\\Omega"
        if QUALIFIER.search(plain) or re.search(r"(?<![{^-])\d", plain) or not is_label:
            return label[0]
        names = [unit_of(each) or each.lower().removesuffix("s") for each in words]
        powers = {"2": "square", "3": "cubic"}
        labels.update(names, (powers[each] for each in re.findall(r"\^\{?([23])", plain)))
        return "".join(rf"\cdot {SCALES[each]}" for each in names if each in SCALES)

    latex = _LABEL.sub(remove, latex)
    return latex.strip(), frozenset(labels - {"unit", "per", *SCALES})


def unit_of(word: str) -> str | None:
    """The canonical name of a known unit, however it is spelled."""
    word = word.lower()
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def is_word(letters: str) -> bool:
    """Whether the letters are a word or a unit, not a function or a product such as `xy`."""
    lower = letters.lower()
    if len(letters) < 2 or re.fullmatch(f"{_FUNCTIONS}|{_MATH_WORDS}", lower):
        return False
    if lower in _SHORT_WORDS or unit_of(lower):
        return True
    is_product = len(letters) == 2 or lower in string.ascii_lowercase or lower.startswith("x")
    return not is_product and bool(re.search("[aeiouy]|s$", lower))
