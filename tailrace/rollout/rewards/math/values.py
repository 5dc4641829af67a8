"""Parses LaTeX into SymPy values, without running it as code, and compares two values."""

import functools
import re
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify.grader import is_assignment_relation, is_equation, is_relation
from sympy.core.relational import Relational

Value = Any
"""A SymPy expression, relation, set, tuple or matrix."""

DIGITS = 6
"""A decimal with at least this many significant digits equals every value that rounds to it."""
MAX_CHARACTERS, MAX_EXPONENT = 2000, 100_000
_NORMALIZATION = NormalizationConfig(malformed_operators=True, nits=True, boxed="none")
# The parser would silently skip a prime, an ellipsis, a subscript or a second number.
_MISREAD = re.compile(r"'|\.\.|\\[lc]?dots|\d \d|(?<![\w{])\d[\d.]*_")


@functools.lru_cache(maxsize=256)
def parse(latex: str) -> Value | None:
    """The value of `latex`, or None if it cannot be parsed completely."""
    if len(latex) <= MAX_CHARACTERS and not _MISREAD.search(latex):
        try:
            return latex2sympy(
                latex,
                is_real=True,
                normalization_config=_NORMALIZATION,
                conversion_config=ConversionConfig(lowercase_symbols=False),
            )
        except Exception:  # The parser has no exception class of its own.
            pass
    # The steps that lead to a result need not be parsable.
    steps, equals, result = latex.rpartition("=")
    return parse(result.strip()) if equals and not re.search(r"[,;<>!]|\\[lgn]e", steps) else None


def same(expected: Value, given: Value) -> bool:
    """Whether two parsed values are mathematically equal. May raise any error of SymPy's."""
    if expected == given:
        return not expected.has(sympy.nan, sympy.zoo)
    if is_equation(given) and not is_equation(expected):
        return _states_a_value(given) and same(expected, _sides(given)[1])
    if is_equation(expected) and not is_equation(given):
        is_value = is_assignment_relation(expected) or not expected.free_symbols
        return is_value and same(_sides(expected)[1], given)
    if is_relation(expected) or is_relation(given):
        return _same_condition(expected, given)
    if _is_cases(expected) != _is_cases(given):
        return _same_set(*(_union(each) if _is_cases(each) else each for each in (expected, given)))
    if isinstance(expected, sympy.FiniteSet) or isinstance(given, sympy.FiniteSet):
        return _same_members(_members(expected), _members(given))
    if isinstance(expected, sympy.Set) and isinstance(given, sympy.Set):
        return _same_set(expected, given)
    if (ordered := items(expected)) is not None or items(given) is not None:
        shapes = {each.doit().shape for each in (expected, given) if _is_matrix(each)}
        is_flat = _is_matrix(expected) == _is_matrix(given) or 1 in min(shapes)
        return len(shapes) < 2 and is_flat and same_in_order(ordered, items(given))
    if isinstance(expected, sympy.Expr) and isinstance(given, sympy.Expr):
        return _same_scalar(expected, given)
    return False


def items(value: Value) -> list[Value] | None:
    """The entries of a tuple or a matrix, or else None. `(1, 2)` is parsed as an interval."""
    if isinstance(value, sympy.Interval):
        return [value.start, value.end] if value.is_open else None
    if _is_matrix(value):
        return list(value.doit())
    return list(value) if isinstance(value, sympy.Tuple) else None


def same_in_order(expected: list[Value] | None, given: list[Value] | None) -> bool:
    if expected is None or given is None:
        return False
    return len(expected) == len(given) and all(map(same, expected, given))


def _is_matrix(value: Value) -> bool:
    return isinstance(value, sympy.MatrixBase | sympy.MatrixExpr)


def _members(value: Value) -> list[Value]:
    return list(value.args) if isinstance(value, sympy.FiniteSet) else [value]


def _same_members(expected: list[Value], given: list[Value]) -> bool:
    all_given = all(any(same(each, other) for other in given) for each in expected)
    return all_given and all(any(same(each, other) for each in expected) for other in given)


def _same_set(expected: Value, given: Value) -> bool:
    if isinstance(expected, sympy.Interval) and isinstance(given, sympy.Interval):
        are_alike = (expected.left_open, expected.right_open) == (given.left_open, given.right_open)
        return are_alike and same_in_order([expected.start, expected.end], [given.start, given.end])
    are_unions = isinstance(expected, sympy.Union) and isinstance(given, sympy.Union)
    if are_unions and _same_members(list(expected.args), list(given.args)):
        return True
    return bool(_exact(expected).symmetric_difference(_exact(given)).is_empty)


def _chain(relation: Value) -> list[Value]:
    """The relations of a chain such as `a < b < c`, as written."""
    return [relation] if isinstance(relation, Relational) else list(relation._unsorted_args)


def _sides(equation: Value) -> tuple[Value, Value]:
    return _chain(equation)[0].lhs, _chain(equation)[-1].rhs


def _states_a_value(equation: Value) -> bool:
    """Whether it gives a result, as `x = 5` and `a + 2b = 5` do, and `2x = 10` does not."""
    left, right = _sides(equation)
    is_name = isinstance(left, sympy.Symbol | sympy.Function) or items(left) is not None
    if is_name or not left.free_symbols or len(_chain(equation)) > 1:
        return True
    terms = sympy.Add.make_args(left.doit())
    is_linear = all(each.as_coeff_Mul()[1].is_Symbol for each in terms)
    return right != 0 and len(left.free_symbols) > 1 and (is_linear or len(terms) == 1)


def _same_condition(expected: Value, given: Value) -> bool:
    if is_equation(expected):
        (left, right), (other_left, other_right) = _sides(expected), _sides(given)
        if left == other_left or not (left.free_symbols or other_left.free_symbols):
            return same(right, other_right)
        return _factor(left - right, other_left - other_right) is not None
    if is_relation(expected) and is_relation(given):
        if expected.free_symbols != given.free_symbols:
            return False
        ours, theirs = _chain(expected), _chain(given)
        if len(ours) == len(theirs) and all(any(_same_bound(a, b) for b in theirs) for a in ours):
            return True
    sets = [_solutions(each) if is_relation(each) else each for each in (expected, given)]
    return all(isinstance(each, sympy.Set) for each in sets) and _same_set(*sets)


def _solutions(relation: Value) -> Value | None:
    if len(relation.free_symbols) != 1:
        return None
    return sympy.Intersection(*(_exact(link).as_set() for link in _chain(relation)))


def _is_cases(value: Value) -> bool:
    """Whether it lists alternative conditions on one variable, such as `x < 0 or x > 3`."""
    is_list = isinstance(value, sympy.FiniteSet) and all(map(is_relation, value.args))
    return is_list and len(value.free_symbols) == 1 and not all(map(is_equation, value.args))


def _union(cases: Value) -> Value:
    return sympy.Union(*map(_solutions, cases.args))


def _same_bound(one: Value, other: Value) -> bool:
    factor = _factor(one.lhs - one.rhs, other.lhs - other.rhs)
    if factor is None:
        return False
    return bool(one.rel_op == (other if factor.is_positive else other.reversed).rel_op)


def _factor(one: Value, other: Value) -> Value | None:
    """The constant by which one is a multiple of the other."""
    factor = sympy.simplify(_exact(one) / _exact(other))
    return factor if factor.is_number and factor.is_finite and not factor.is_zero else None


def _exact(value: Value) -> Value:
    """Evaluates the value, with each decimal as an exact fraction and `i` as the imaginary unit."""
    for node in sympy.postorder_traversal(value):
        grows_fast = isinstance(node, sympy.Pow | sympy.exp | sympy.factorial)
        if grows_fast and node.args[-1].is_number and abs(node.args[-1].evalf()) > MAX_EXPONENT:
            raise OverflowError("too large to evaluate")
    changes = {each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)}
    changes |= {each: sympy.I for each in value.free_symbols if str(each) == "i"}
    return value.xreplace(changes).doit()


def _same_scalar(expected: Value, given: Value) -> bool:
    one, other = _exact(expected), _exact(given)
    if one.has(sympy.nan, sympy.zoo) or other.has(sympy.nan, sympy.zoo):
        return False
    if one == other or one.is_infinite or other.is_infinite:
        return bool(one == other)
    difference = one - other
    if not difference.is_number:
        # One point is enough to tell most of them apart, and simplifying is slow.
        symbols = enumerate(sorted(difference.free_symbols, key=str))
        tried = difference.subs({each: sympy.Rational(11 + 2 * n, 7) for n, each in symbols})
        if tried.is_number and tried.is_finite and not _is_zero(tried):
            return False
        return bool(sympy.expand(difference) == 0 or sympy.simplify(difference) == 0)
    if _is_zero(difference):
        return True
    decimals = expected.atoms(sympy.Float)
    if decimals or not one.is_Integer:  # An exact integer must be met exactly.
        decimals |= given.atoms(sympy.Float)
    if not decimals or not one.is_number:
        return False
    size, error = abs(one.evalf(30)), abs(difference.evalf(30))
    is_close = error <= 0.5 * 10**-DIGITS * min(1, 10 * size)
    return bool(is_close or error <= size * max(map(_rounding, decimals)))


def _is_zero(number: Value) -> bool:
    """Whether the number is 0, or a rounding error that shrinks as the precision grows."""
    rough, fine = (abs(number.evalf(digits)) for digits in (30, 300))
    return bool(fine == 0 or (fine < rough * 1e-100 and fine < 1e-100))


def _rounding(number: sympy.Float) -> float:
    """The relative error that this decimal may have from being rounded."""
    decimal = Decimal(str(abs(number)))
    digits = "".join(map(str, decimal.as_tuple().digits)).rstrip("0")
    if len(digits) < DIGITS or decimal == decimal.to_integral_value():
        return 0.0
    return 0.5 / int(digits)
