"""Extracts a text's final answer, together with any alternatives that the text offers."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tailrace.rollout.data.names import brace_content
from tailrace.rollout.rewards.math.normalization import QUALIFIER, SCALES, is_word, unit_of

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_STATED = re.compile(
    r"####(?=\s*[^\sA-Za-z#*])|^A:|答案[是为:：]*"  # noqa: RUF001
    r"|\b(?:answer|correct (?:option|choice))\b[*_}]*"
    r"(?:[^\n.:=$\\\d]{0,60}?\b(?:is|are|be)\b[*_]*:?|\s*[:=]|(?=\n))",
    re.IGNORECASE | re.MULTILINE,
)
_CORRECTION = re.compile(
    r"\b(?:wait|wrong|mistake|error|actually|incorrect|correct\w*|instead|no|not|recheck\w*)\b",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(r"\b(?:so|thus|hence|therefore|then|gives?|final|finally)\b", re.I)
_ALTERNATIVE = re.compile(
    r"(?:\W*\b(?:or|and|maybe|perhaps|possibly)\b)+(?: it is)?\W*|\W*[或和]\W*"
    r"| \w+,? or\W*",
    re.IGNORECASE,
)
_DISPLAY = re.compile(
    r"\$\$.{0,2000}?\$\$|\\\[.{0,2000}?\\\]|\\begin\{.{0,2000}?\\end\{", re.DOTALL
)
_TOKEN = re.compile(
    r"\\[a-zA-Z]+|\\.|(?P<brace>[{}])"
    r"|(?P<letters>(?<!\d)[A-Za-z]+(?:['’][a-z]+)?)"  # noqa: RUF001
    # The end of a line or a sentence, a dash, an emoji, or a word in another script than Greek.
    r"|(?P<stop>\n|\.{2,}(?=\d)|(?:[.?]|(?<!\d ):)(?=[\s*_]|\Z)|[\u3002\uff0c\uff1a]"
    r"|\s[\u2013\u2014]|[\u2600-\u27bf\U0001f300-\U0001faff]"
    r"|[^\W\d_A-Za-z\u0370-\u03ff²³¹⁰-⁹¼-¾⅐-⅞]+)"
)
_IN_WORDS = {
    r"(?:the )?square root of ([\d.]*\d)": r"\\sqrt{\1}",
    r"(?:negative|minus) (?=[\d$\\])": "-",
    r"(?<=[\d$}]) plus (?=[\d$\\])": "+",
    r"(?<=[\d$}]) times (?=[\d$\\]|pi\b|sqrt)": r"\\times ",
    r"(?<=[\d$}]) (?:over|out of|divided by) (?=[\d$\\])": "/",
    r"(?<=\d) to the power of (?=\d)": "^",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?<=\d) factorial\b": "!",
    r"(?<=\d) and a half\b": r"\\frac{1}{2}",
    r"(?<=\d) ?per ?cent\b": "%",
}


class Span(NamedTuple):
    start: int
    end: int
    text: str


def final_answers(text: str, may_guess: bool = True) -> list[str]:
    """The text's final answers: none, one, or several that it joins with "or" or "and".

    A box is preferred to a stated answer ("Answer: ..."), and that to the last expression, which
    is taken only if `may_guess`.
    """
    text = _within_tags(text)
    if _BOX.search(text) and (boxes := list(_boxes(text))):
        return _boxed(text, boxes)
    text = _tidy(text)
    if (stated := _stated(text)) is not None:
        return stated
    spans = list(_expressions(text))
    if not spans:
        return [text]
    is_bare = not re.search(r"\w", text[: spans[0].start] + text[spans[0].end :])
    return _with_alternatives(text, spans, len(spans) - 1) if may_guess or is_bare else []


def stated_words(text: str) -> str:
    """The final answer for a question whose answer is in words, or is the letter of a choice."""
    text = _within_tags(text)
    if _BOX.search(text) and (boxes := list(_boxes(text))):
        return ", ".join(dict.fromkeys(_boxed(text, boxes)))
    text = _tidy(text)
    ends = [each.end() for each in _STATED.finditer(text)]
    return re.split(r"\n|,? (?:because|since) ", text[ends[-1] :].strip())[0] if ends else text


def expected_answers(answer: str) -> list[str]:
    """The final answers of a row's worked solution. Any other answer is returned whole."""
    answer = answer.rpartition("####")[2].strip()
    if _BOX.search(answer) or _STATED.search(answer):
        return final_answers(answer)
    prose = re.sub(r"\\[a-zA-Z]+(?:\{[^{}]*\})?", "", answer)
    words = [each for each in re.findall("[A-Za-z]+", prose) if is_word(each)]
    ending = re.split(r"\n|\. ", prose)[-1]
    is_worked = len(words) >= 3 and re.match(r"[A-Z][a-z]* |.*\.\s", prose, re.DOTALL)
    return final_answers(answer) if is_worked and not QUALIFIER.search(ending) else [answer]


def _within_tags(text: str) -> str:
    _, opening, rest = text.rpartition("<answer>")
    return f"Answer: {rest.partition('</answer>')[0]}" if opening else text


def _tidy(text: str) -> str:
    """Removes markup and GSM8K's <<calculations>>, and turns operators in words into symbols."""
    text = re.sub(r"<<[^<>\n]*>>|`|__|</?[a-z_]{3,}>|<\|\w+\|>", "", text)
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(]|-\d)", "", text)
    text = re.sub(r"(?m)^ ?- |\n(?= ?[+=] )", " ", text)  # Bullets, and line breaks within a sum.
    text = _DISPLAY.sub(lambda found: found[0].replace("\n", " "), text)
    for words, symbols in _IN_WORDS.items():
        text = re.sub(words, symbols, text)
    return text


def _boxes(text: str) -> Iterator[Span]:
    """Yields the outermost boxes that are not empty. An unclosed one is yielded without text."""
    end = 0
    while box := _BOX.search(text, end):
        if text.startswith("{", box.end()):
            if (inside := brace_content(text, box.end() + 1)) is None:
                yield Span(box.start(), len(text), "")
                return
            end = box.end() + len(inside) + 2
        else:
            inside = re.split(r"[$\s]", text[box.end() : box.end() + 100])[0]
            end, inside = box.end() + len(inside), inside if re.search(r"\d", inside) else ""
        if inside.strip(" \n."):
            yield Span(box.start(), end, inside.strip())


def _boxed(text: str, boxes: list[Span]) -> list[str]:
    """The contents of the last box, and of the alternatives that the text joins to it."""
    if not boxes[-1].text:
        return []
    if len(boxes) > 1 and _is_negated(text[boxes[-2].end : boxes[-1].start]):
        text, boxes = text[: boxes[-1].start], boxes[:-1]
    if _STATED.search(boxes[-1].text):
        return final_answers(re.sub(r"\\text\{([^{}]*)\}", r"\1", boxes[-1].text))
    rest = _tidy(text[boxes[-1].end :])
    first = len(boxes) - 1
    while first and _joins_boxes(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    unboxed = re.match(r"[\s$,]*(?:\\[\])])?[\s,]*or\b(?: maybe| perhaps)?(?=[\s$]*[-\d\\])", rest)
    others = [each.text for each in _expressions(rest[unboxed.end() :])][:1] if unboxed else []
    return [each.text for each in boxes[first:]] + others


def without_steps(text: str) -> str:
    """The text from the last box on, if that box names another quantity than those before it.

    So `m = [7], n = [9] and m + n = [16]` may mean 16, but `x = [1] and x = [2]` means both.
    """
    boxes = list(_boxes(text))[-8:]
    gaps = [text[one.end : other.start] for one, other in pairwise([Span(0, 0, ""), *boxes])]
    *earlier, last = [_quantity(each[-80:]) for each in gaps] or [""]
    is_hedge = re.search(r"\b(?:or|maybe|perhaps|also|(?:an)?other)\b", "".join(gaps[1:][-1:]))
    is_new = earlier and last and last not in earlier and not is_hedge
    return text[boxes[-1].start :] if is_new else text


def _quantity(before: str) -> str:
    """The name, without subscripts, that the text before a box gives to the box's value."""
    if named := re.search(r"(\w+)\$? (?:is|equals)[\s$\\(\[]*\Z", before):
        return named[1]
    named = re.search(r"([^$,;.:=]+)=[\s$]*\Z", before)
    symbols = re.sub(
        "[A-Za-z]+", lambda w: "" if is_word(w[0]) else w[0], named[1] if named else ""
    )
    return re.sub(r"_\{?\w+\}?|\\[(\[]|\s", "", symbols)


def _joins_boxes(gap: str) -> bool:
    """Whether the text between two boxes makes both part of the answer."""
    plain = re.sub(r"\\[a-zA-Z]+", " ", gap)
    if not any(map(is_word, re.findall("[A-Za-z]+", plain))):
        return len(gap) < 70
    if len(gap) >= 70 or re.search(r"\banswer\b", plain, re.IGNORECASE):
        return bool(re.search(r"\bor\b" + r"\W*\Z" * (len(gap) >= 70), plain, re.IGNORECASE))
    if re.search(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b", plain, re.IGNORECASE):
        return True
    moves_on = _CORRECTION.search(plain) or _CONCLUSION.search(plain) or re.search(r"\.\s", plain)
    return not moves_on and bool(re.search(r"\band\b|[,;]", plain))


def _stated(text: str) -> list[str] | None:
    """What follows the last "the answer is" or the like, if a value follows it at once."""
    for mark in reversed(list(_STATED.finditer(text))[-8:]):
        before, rest = text[: mark.start()][-40:], text[mark.end() :]
        if not (spans := list(_expressions(rest))):
            continue
        lead = re.sub(r"\\[a-zA-Z]+", "", rest[: spans[0].start])
        filler = r"(?i)\b(?:about|approximately|exactly|equal|to|just|simply|either|then|thus)\b"
        if not re.search(r"\w", re.sub(filler, "", lead)):
            return _result(rest, spans)
        if re.fullmatch(r"\W*(?:at (?:least|most)|\w+ than|over|under)\W*", lead):
            return []
        # Words follow the mark, so take the last expression of that sentence.
        line = rest.strip().partition("\n")[0]
        opens_sentence = re.search(r"(?i)(?:\A|\n|\. )\W*(?:(?:the|final) )*\Z", before)
        if line != rest.strip() and not (opens_sentence and line.endswith(".")):
            return None
        spans = list(_expressions(line))
        return _with_alternatives(line, spans, len(spans) - 1) if spans else None
    return None


def _result(text: str, spans: list[Span]) -> list[str]:
    """The first expression, or the result of a sum with words such as "3 cats + 4 cats = 7"."""
    last, is_result = 0, True
    for before, span in pairwise(spans):
        link = text[before.end : span.start] + span.text
        if not re.match(r"[A-Za-z $]+(?:[+*/=\u00d7]|- |x \d)", link):
            break
        last, is_result = last + 1, "=" in link
    return _with_alternatives(text, spans, last) if is_result else []


def _with_alternatives(text: str, spans: list[Span], chosen: int) -> list[str]:
    """The chosen expression, and its neighbours that "or" or "and" joins to it."""

    def gap(number: int) -> str:
        return text[spans[number - 1].end if number else 0 : spans[number].start]

    if re.match(r"[\s$]*(?:or (?:more|less|fewer|so)\b|to \$?\d)", text[spans[chosen].end :]):
        return []
    if _is_negated(gap(chosen)):
        is_contrast = 0 < chosen < 100 and len(gap(chosen)) < 12  # "15, not 12"
        return _with_alternatives(text, spans[:chosen], chosen - 1) if is_contrast else []
    first = last = chosen
    while first and _ALTERNATIVE.fullmatch(gap(first)[:40]):
        first -= 1
    while last + 1 < len(spans) and _ALTERNATIVE.fullmatch(gap(last + 1)[:40]):
        last += 1
    return [each.text for each in spans[first : last + 1]]


def _is_negated(before: str) -> bool:
    return bool(re.search(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?[\s$\\(]*\Z", before[-40:]))


def _expressions(text: str) -> Iterator[Span]:
    """Yields each stretch between words or sentences that holds a value, with its unit."""
    start = depth = 0
    for token in _TOKEN.finditer(text):
        if token["brace"]:
            depth = max(0, depth + (1 if token[0] == "{" else -1))
        elif token[0] == "\n" or (not depth and _ends_expression(text, token)):
            depth = 0
            yield from _trimmed(text, start, token.start())
            start = token.end()
    yield from _trimmed(text, start, len(text))


def _ends_expression(text: str, token: re.Match[str]) -> bool:
    if not (letters := token["letters"]):
        return bool(token["stop"])
    if letters in ("a", "A", "I"):
        return bool(re.match(r" [\w$]", text[token.end() : token.end() + 2]))
    if text.startswith(("(", "^"), token.end()) and letters.islower():
        return False
    follows_value = re.search(r"[\d}$][ /]?\Z", text[max(0, token.start() - 2) : token.start()])
    if follows_value and letters != "in" and (letters.lower() in SCALES or unit_of(letters)):
        return False
    return not letters.isalpha() or is_word(letters)


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    piece = re.sub(r"\A[\s,;:=)\]*#>~≈\"!]+", "", text[start:end])
    start, piece = end - len(piece), piece.rstrip(' \t\r,;([*"-/=')
    if piece.count("(") > piece.count(")") + piece.count("]"):  # A remark in brackets follows.
        before, _, after = piece.rpartition("(")
        piece = before if before.strip() else after
    elif piece.endswith(")") and piece.count(")") > piece.count("(") + piece.count("["):
        piece = piece[:-1]
    if re.search(r"[\dπ∞¼-¾⅐-⅞]|\\[a-zA-Z]|\bpi\b|\w ?[-+*/^=<>] ?\w\b|\$\w+\$", piece):
        yield Span(start, start + len(piece), piece)
