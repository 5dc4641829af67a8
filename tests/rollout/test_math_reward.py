"""Each table's lines are `text | the row's answer | score`, with ↵ for a line break."""

import json
import threading

import numpy as np
import pytest

from tailrace.rollout.rewards import math_score

TABLES = {}
TABLES["reasoning"] = r"""
<think>Perhaps \boxed{12}. But I should redo the sum, since | 12 | 0
<think>Is it \boxed{12}? No.</think>It is 15. | 12 | 0
<think>Is it \boxed{15}? No.</think>↵Answer: 12 | 12 | 1
Is it \boxed{12}?</think>It is 15. | 12 | 0
<think>a</think>\boxed{12}<think>Or is it | 12 | 0
<think>\boxed{12}</think> | 12 | 0
[THINK]\boxed{12}[/THINK]I give up. | 12 | 0
<thinking>15</thinking><answer>12</answer> | 12 | 1
<answer> 3\sqrt{7} </answer> in 3 steps | 3 | 0
<think>no</think>↵↵Yes | yes | 1
"""
TABLES["bases"] = r"""
\boxed{61_8} | 61_8 | 1
\boxed{61_{8}} | 61_8 | 1
\boxed{618} | 61_8 | 0
\boxed{61_9} | 61_8 | 0
\boxed{49} | 61_8 | 0
\boxed{61} | 61_8 | 1
\boxed{61_8} | 618 | 0
\boxed{(1011)_2} | 1011_{\text{two}} | 1
\boxed{1011 \text{ base } 2} | 1011_2 | 1
\boxed{1A_{16}} | 1A_{16} | 1
\boxed{1B_{16}} | 1A_{16} | 0
\boxed{-12_{3}} | -12_3 | 1
\boxed{0.12_4} | 0.12_3 | 0
\boxed{10_2 + 1} | 11 | 0
The answer is 4210_5. | 4210_{5} | 1
\boxed{x_1 + 2x_2} | 2x_2 + x_1 | 1
"""
TABLES["units"] = r"""
\boxed{45} | \$45 | 1
\boxed{\$1,\!250.50} | 1250.5 | 1
\boxed{32348} | \$32,\!348 | 1
\boxed{10{,}000} | 10\,000 | 1
\boxed{1 000} | 1000 | 1
It costs $5 and then €45.00. | \$45 | 1
\boxed{5\sqrt{2}} | 5\sqrt{2} \text{ square feet} | 1
\boxed{5} | 5\sqrt{2} \text{ square feet} | 0
\boxed{\sqrt{50} \text{ ft}^2} | 5\sqrt{2} \text{ square feet} | 1
\boxed{864} | 864 \mbox{ inches}^2 | 1
\boxed{5 \text{ m}} | 5 \text{ cm} | 0
\boxed{5\,\mathrm{cm}} | 5 \text{ centimeters} | 1
\boxed{9.8\ \mathrm{m/s^2}} | 9.8 | 1
\boxed{9.8 \mathrm{~m} / \mathrm{s}^{2}} | 9.8 | 1
\boxed{18 dollars} | 18 | 1
\boxed{12\pi \text{ cm}^3} | 12\pi | 1
\boxed{5 \text{ million}} | 5 | 0
It is 5 million. | 5000000 | 1
\boxed{5 \text{ or more}} | 5 | 0
\boxed{2c} | 2 | 0
\boxed{3m} | 3 | 0
\boxed{4t} | 4s | 0
\boxed{2ab} | 2 | 0
\boxed{2mg} | 2 | 0
\boxed{\frac{1}{2}\%} | 0.5 | 0
\boxed{2} | 2 abc | 0
\boxed{3\text{ cm} + \frac{1}{2}} | 3 | 0
The answer is 5 m. | 5 | 1
It is 12cm long. | 12 | 1
It is 5 km away. | 5 \text{ cm} | 0
\boxed{12^{\text{th}}} | 12 | 1
He came 12th. | 12 | 1
\boxed{30} | 30^\circ | 1
\boxed{30°} | 30^{\circ} | 1
\boxed{30 \text{ degrees}} | 30^\circ | 1
\boxed{30^\circ 15'} | 30^\circ | 0
\boxed{\sin 30^\circ} | \frac12 | 1
\boxed{30^\circ, 150^\circ} | 150, 30 | 1
\boxed{10} | 10\% | 1
\boxed{12.5\%} | 12.5 | 1
\boxed{0.1} | 10\% | 1
It is 50 percent. | 0.5 | 1
\boxed{0.5\%} | 0.5 | 0
\boxed{0.1\%} | 10\% | 0
\boxed{33\frac{1}{3}\%} | \frac13 | 1
\boxed{4:30 \text{ a.m.}} | \text{4:30 p.m.} | 0
\boxed{4:30 \text{ PM}} | \text{4:30 p.m.} | 1
\boxed{2:15} | 4:30 | 0
\boxed{1:3:2} | 1:2:3 | 0
\boxed{3:4} | \frac34 | 1
"""
TABLES["unboxed"] = r"""
Answer: 3\sqrt{7} | 3 | 0
Answer: 3\sqrt{7} | 7 | 0
Answer: 3\sqrt{7} | 3\sqrt{7} | 1
\sqrt{8} | 2\sqrt{2} | 1
The answer is 3√7. | \sqrt{63} | 1
The answer is 3 sqrt(7). | 3 | 0
The answer is 3*sqrt(7) | 3\sqrt7 | 1
The answer is 3 times the square root of 7. | 3 | 0
Answer: 2x + 1 | 2 | 0
The difference is 50% - 25% = 25%. | 25 | 1
She pays $18,000/year. | 18000 | 1
Answer: $2 n-1$ | 2 | 0
Answer: $2 n-1$ | 2n - 1 | 1
Answer: 5 cm, 6 cm | 5 | 0
Answer: 3 cats + 4 cats = 7 cats | 3 | 0
Answer: 3 cats + 4 cats = 7 cats | 7 | 1
Answer: 11 cats or 12 cats | 11 | 0
Answer: 2x + 1 | 1+2x | 1
Answer: 2\pi | 2 | 0
Answer: 2 pi | 2\pi | 1
Answer: 5! | 5 | 0
Answer: 2^10 | 1024 | 1
Answer: 2**10 | 1024 | 1
Answer: 5² | 5 | 0
Answer: 3 + 4i | 3 | 0
Answer: 1 1/2 | 1.5 | 1
Answer: 2½ | 2.5 | 1
Answer: (1, 2) | 1 | 0
Answer: (1, 2) | (1,2) | 1
Answer: 3, 5 | 3 | 0
Answer: 11 or 12 | 11 | 0
It is 11 or maybe 12. | 12 | 0
The answer is not 12. | 12 | 0
It is 15, not 12. | 15 | 1
The answer is negative 5. | 5 | 0
Answer: x > 5 | 5 | 0
Answer: 3 \text{ or } 4 | 3 | 0
Answer: 7 \foo{2} | 7 | 0
Answer: 3 x 10^8 | 3e8 | 1
Answer: 5 choose 2 | 5 | 0
Answer: 3 floor(x) | 3 | 0
Answer: 3 theta | 3 | 0
Answer: 3↵+ \sqrt{2} | 3 | 0
Answer: 3 : 4 | 3 | 0
Answer: - 34 | 34 | 0
Answer: 12 ✅ | 12 | 1
The answer is 3 hours 20 minutes. | 3 | 0
The answer is at least 5. | 5 | 0
The answer is 5 or more. | 5 | 0
Of 9 buses she needs at least 5. | 5 | 1
Total = 1,000 + 200 = 1,200 dollars | 1200 | 1
**Answer:** 12 | 12 | 1
**Final Answer**↵↵12 | 12 | 1
The answer is **12** (after 3 steps). | 12 | 1
The answer is 12, since 3 * 4 is that. | 12 | 1
The final answer is $\frac{1}{2}$. I hope it is correct. | 0.5 | 1
Answer: After 3 days she has 7. | 7 | 1
To find the answer: first add 3 and 4.↵That gives 7. | 7 | 1
So we get↵\[↵x = \frac{3}{4}↵\] | 0.75 | 1
So the area is \(4\pi\) square units. | 4\pi | 1
So the area is \(4\pi\) square units. | 4 | 0
She makes 9 * 2 = $<<9*2=18>>18 a day.↵#### 18 | 18 | 1
#### Step 1↵Add 3 and 4 to get 7. | 7 | 1
It's a 20% raise. | 20 | 1
- Total: 42 | 42 | 1
The answer is x. | x | 1
答案是12。 | 12 | 1
"""
TABLES["boxes"] = r"""
Either \boxed{11} or \boxed{12} | 12 | 0
Either \boxed{11} or \boxed{12} | 11 | 0
$\boxed{11}$, or perhaps it is $\boxed{12}$ | 12 | 0
\boxed{11}, \boxed{12} | 12 | 0
\boxed{11}↵\boxed{12} | 12 | 0
\boxed{12} or 13 | 12 | 0
\boxed{0.5} or 1/2 | 0.5 | 1
\boxed{11} and \boxed{12} | 12, 11 | 1
$x = \boxed{2}$ and $y = \boxed{3}$ | (2, 3) | 1
\boxed{12} \boxed{12} | 12 | 1
\boxed{\frac{1}{2}} or \boxed{0.5} | \frac12 | 1
So \boxed{(1,2)}.↵↵**Final Answer**↵\boxed{(1, 2)} | (1,2) | 1
I had \boxed{11}. That was wrong, so it is \boxed{12}. | 12 | 1
I had \boxed{11}. That was wrong, so it is \boxed{12}. | 11 | 0
$\boxed{113}$↵↵Note that the answer is not divisible by 3. | 113 | 1
$\boxed{113}$↵↵Note that the answer is not divisible by 3. | 3 | 0
$\boxed{12}$↵↵The final answer is consistent with the bound 20. | 20 | 0
$\boxed{12}$↵↵Note: if order did not matter, the answer would be 6. | 12 | 1
So $m=\boxed{7}$, $n=\boxed{9}$, and $m+n=\boxed{16}$. | 16 | 1
So $m=\boxed{7}$, $n=\boxed{9}$, and $m+n=\boxed{16}$. | 9 | 0
\boxed{16} | So $m=\boxed{7}$, $n=\boxed{9}$, and $m+n=\boxed{16}$. | 1
So r = \boxed{3}, and the area is \boxed{9\pi} | 9\pi | 1
Thus x = \boxed{11} and x = \boxed{12} | 12 | 0
$x_1 = \boxed{11}$, $x_2 = \boxed{12}$ | 12 | 0
x = \boxed{11} or y = \boxed{12} | 12 | 0
One is \boxed{11} and the other is \boxed{12} | 12 | 0
It is \boxed{11}, not \boxed{12}. | 12 | 0
\boxed{12}, as 3 * 4 shows in 2 steps | 12 | 1
\boxed{12}, which I put in \boxed{}. | 12 | 1
\boxed{12}. Or rather \boxed{1 | 12 | 0
\boxed{12 | 12 | 0
\boxed{\boxed{12}} | 12 | 1
$\boxed 7$ | 7 | 1
\fbox{7} | 7 | 1
\boxed{\foo{3}} so 12 | 12 | 0
\boxed{yes} or \boxed{no} | no | 0
\boxed{A} or \boxed{B} | B | 0
\boxed{A} or \boxed{B} | A | 0
\boxed{x} or \boxed{y} | y | 0
"""
TABLES["magnitudes"] = r"""
\boxed{\frac{1}{2^{70}}} | \frac{1}{2^{71}} | 0
\boxed{2^{-71}} | \frac{1}{2^{71}} | 1
\boxed{0} | \frac{1}{2^{71}} | 0
\boxed{\frac{x}{2^{70}}} | \frac{x}{2^{71}} | 0
\boxed{(1, 10^{-30})} | (1, 10^{-31}) | 0
\boxed{x < 10^{-30}} | x < 10^{-31} | 0
\boxed{e^{-100}} | e^{-101} | 0
\boxed{1 + e^{-200}} | 1 | 0
\boxed{2^{200} + \sqrt{2}} | 2^{200} + \sqrt{3} | 0
\boxed{8.7 \times 10^{8}} | 8.7e8 | 1
\boxed{8.8 \times 10^{8}} | 8.7e8 | 0
\boxed{1.6 \cdot 10^{-19}} | 1.6e-19 | 1
\boxed{1.7e-19} | 1.6 \times 10^{-19} | 0
\boxed{6.02E+23} | 602000000000000000000000 | 1
\boxed{6.02214 \times 10^{23}} | 6.02214076e23 | 1
\boxed{100000000000000000001} | 10^{20} | 0
\boxed{10000001.0} | 10000000 | 0
\boxed{1.04858 \times 10^6} | 2^{20} | 0
\boxed{1234567.9} | 1234567.5 | 0
\boxed{0.333333} | \frac13 | 1
\boxed{0.33} | \frac13 | 0
\boxed{333333333333.33} | \frac{10^{12}}{3} | 1
\boxed{0.3} | 0.30000000000000004 | 1
\boxed{0.\overline{3}} | \frac13 | 1
\boxed{0.1\overline{6}} | \frac16 | 1
\boxed{073} | 73 | 1
\boxed{9^{9^{9^9}}} | 5 | 0
\boxed{(10^{9})!} | 5 | 0
\boxed{2^{2^{100}}} | 2^{2^{100}} | 1
\boxed{7 + \sin(\sin^2 1 + \cos^2 1 - 1)} | 5 | 0
\boxed{\frac{1}{0}} | \frac{2}{0} | 0
"""
TABLES["structures"] = r"""
\boxed{\left( 3, \dfrac{\pi}{2} \right)} | (3,\frac{\pi}{2}) | 1
\boxed{(2, 1)} | (1, 2) | 0
\boxed{(1, 3, 2)} | (1, 2, 3) | 0
\boxed{1, 2, 3} | (1, 2, 3) | 1
\boxed{\{1, 2\}} | (1, 2) | 0
\boxed{[1, 2)} | [1, 2] | 0
\boxed{1} | [1, 2] | 0
\boxed{[0.5, \infty)} | \left[\frac12, \infty\right) | 1
\boxed{(3,\infty) \cup (-\infty,0)} | (-\infty, 0) \cup (3, \infty) | 1
\boxed{[3,\infty) \cup (-\infty,0)} | (-\infty, 0) \cup (3, \infty) | 0
\boxed{x \in [-2, 7]} | [-2,7] | 1
\boxed{[-2, 7]} | x \in [-2,7] | 1
\boxed{-2 \le x \le 7} | [-2,7] | 1
\boxed{-2 < x \le 7} | [-2,7] | 0
\boxed{x<0 \text{ or } x>3} | (-\infty,0)\cup(3,\infty) | 1
\boxed{12102} | (12,102) | 0
\boxed{3 < x} | x > 3 | 1
\boxed{x < 3} | x > 3 | 0
\boxed{\{3, 2, 1\}} | \{1,2,3\} | 1
\boxed{1, 2} | 1, 2, 3 | 0
\boxed{1, 2, \ldots} | 1, 2 | 0
\boxed{1+\sqrt{5}, 1-\sqrt5} | 1 \pm \sqrt{5} | 1
\boxed{1+\sqrt{5}} | 1 \pm \sqrt{5} | 0
\boxed{(3,4), (1,2)} | $(1,2),(3,4)$ | 1
\boxed{2 \text{ and } 1} | $1$ or $2$ | 1
\boxed{y = 2, x = 1} | x=1, y=2 | 1
\boxed{x = 2, y = 1} | x=1, y=2 | 0
\boxed{2, 1} | x=1, y=2 | 0
\boxed{x = 2 \text{ or } x = 1} | 1, 2 | 1
\boxed{(x, y) = (1, 2)} | (1, 2) | 1
\boxed{\begin{bmatrix} .5&0\\0&1\end{bmatrix}} | \begin{pmatrix} 1/2&0\\↵0&1 \end{pmatrix} | 1
\boxed{\begin{pmatrix} 1&3\\2&4 \end{pmatrix}} | \begin{pmatrix} 1&2\\3&4 \end{pmatrix} | 0
\boxed{\frac12 \begin{pmatrix} 2 \\ 4 \end{pmatrix}} | \begin{pmatrix} 1 \\ 2 \end{pmatrix} | 1
\boxed{2} | \begin{pmatrix} 1 \\↵2 \end{pmatrix} | 0
\boxed{\varnothing} | \emptyset | 1
\boxed{-\infty} | \infty | 0
"""
TABLES["algebra"] = r"""
\boxed{\frac{9}{5}} | 1\frac{4}{5} | 1
\boxed{-1.5} | -1 \frac{1}{2} | 1
\boxed{2(3)} | 5 | 0
\boxed{2\binom{5}{2}} | 20 | 1
\boxed{(2)(3)} | 6 | 1
\boxed{3 4} | 7 | 0
\boxed{3 4} | 34 | 0
\boxed{(x+1)^2} | x^2+2x+1 | 1
\boxed{x^2(x+1)} | x^3+x^2 | 1
\boxed{\frac{1}{\sqrt2}} | \frac{\sqrt{2}}{2} | 1
\boxed{\sqrt{3+2\sqrt2}} | 1+\sqrt2 | 1
\boxed{\log_2(8)} | 3 | 1
\boxed{\log_2 8} | 3 | 1
\boxed{(1+i)^2} | 2i | 1
\boxed{6 + 5i} | 6 - 5i | 0
\boxed{2R} | 2r | 0
\boxed{|x|} | x | 0
\boxed{f'(x)} | f(x) | 0
\boxed{x = 5} | 5 | 1
\boxed{5} | x=5 | 1
\boxed{y = 5} | x=5 | 0
\boxed{x^2 - 4 = 0} | 0 | 0
\boxed{x^2=4} | 4 | 0
\boxed{2x=10} | 10 | 0
\boxed{\frac{x^2}{4}+y^2=1} | 1 | 0
\boxed{a + 2b = 5} | 5 | 1
\boxed{AB = 5} | 5 | 1
\boxed{f(3) = 5} | 5 | 1
\boxed{\sin\theta = \frac12} | 0.5 | 1
\boxed{-2,-2,3} | -2,3,3 | 0
\boxed{3,-2,3} | -2,3,3 | 1
\boxed{2\mathrm{\pi}} | 2 | 0
\boxed{2\mathrm{\pi}} | 2\pi | 1
\boxed{3\mathrm{x}} | 3 | 0
\boxed{45,135} | 45^\circ, 135^\circ | 1
\boxed{(1,+\infty)} | \{x|x>1\} | 1
\boxed{2x - y + 3 = 0} | y = 2x + 3 | 1
\boxed{2x + y + 3 = 0} | y = 2x + 3 | 0
\boxed{2x} | f(x)=2 x | 1
\boxed{\sqrt{2} \approx 1.41} | \sqrt2 | 1
\boxed{\mathbf{12}} | 12 | 1
\boxed{\text{12}} | 12. | 1
\boxed{12} | We add them to get $\boxed{12}$. | 1
\boxed{72} | She sold 48 + 24 = 72 clips in all of May.↵So she has 72 clips. | 1
\boxed{3} | All odd numbers greater than 3. | 0
"""
TABLES["words and choices"] = r"""
\boxed{B} | \text{(B)} | 1
\boxed{\textbf{(B)}\ 12} | B | 1
\boxed{\textbf{(B)}\ 12} | 12 | 1
\boxed{12} | \textbf{(B) } 12 | 1
\boxed{\text{(C)}} | B | 0
\boxed{A, B} | A | 0
\boxed{(A) (B)} | A | 0
The answer is (B). | B | 1
Answer: B. Paris | B | 1
Answer: A or B | A | 0
The correct option is C, because it fits. | C | 1
A cat sat. | A | 0
\boxed{\text{E}} | E | 1
\boxed{\text{Evelyn}} | \text{Evelyn} | 1
\boxed{even} | \text{Even} | 1
The answer is yes. | Yes | 1
\boxed{York New} | New York | 0
\boxed{\text{no solution}} | No solution | 1
\boxed{n \text{ is odd}} | n \text{ is even} | 0
\boxed{10 \text{ increase}} | 10 \text{ decrease} | 0
\boxed{x \cdot y} | xy | 1
"""


@pytest.mark.parametrize("kind", TABLES)
def test_the_final_answer_scores_if_it_is_right_and_only_then(kind):
    wrong = []
    for line in TABLES[kind].strip().splitlines():
        text, answer, score = line.replace("↵", "\n").split(" | ")
        if math_score(text, answer) != int(score):
            wrong.append(line)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, json.dumps, repr, lambda a: str(np.array(a))]
)
def test_any_of_a_list_of_answers_is_accepted(form):
    answers = form([r"\frac{19}{2}", "nine", "(1, 2)"])
    texts = [r"\boxed{9.5}", "Nine", r"\boxed{(1,2)}", r"\boxed{19}", r"\boxed{1}"]
    assert [math_score(each, answers) for each in texts] == [1, 1, 1, 0, 0]


def test_an_integer_may_have_any_length():
    assert math_score(rf"\boxed{{1{'0' * 5000}}}", 10**5000) == 1
    assert math_score(rf"\boxed{{1{'0' * 4999}1}}", 10**5000) == 0


@pytest.mark.parametrize(
    "filler",
    ["So 1 + 2 = 3. ", r"\boxed{1} is a step. "]
    + [pytest.param(e, marks=pytest.mark.slow) for e in ("$", r"\[ {", "1 ", "answer ", "\n", " ")],
)
def test_an_answer_is_found_after_32k_tokens_of_anything(filler):
    start = filler * (128_000 // len(filler))
    assert math_score(start + "\nThe final answer is \\boxed{12}", "12") == 1
    assert math_score(start + "\nThe final answer is 12.", "12") == ("boxed" not in start)


def test_any_thread_may_score():
    scores = []
    thread = threading.Thread(target=lambda: scores.append(math_score(r"\boxed{\frac12}", "0.5")))
    thread.start()
    thread.join()
    assert scores == [1]
