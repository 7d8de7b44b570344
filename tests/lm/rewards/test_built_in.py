import json
import subprocess
import sys
from pathlib import Path

import pytest

from hpc_rl.lm.rewards import gsm8k, math
from hpc_rl.lm.sample import Sample

CASES = Path(__file__).with_name("answers.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", list(map(json.loads, CASES)))
def test_answers_that_are_easily_misread(case):
    reward = {"gsm8k": gsm8k, "math": math}[case["reward"]]
    sample = Sample(response=case["response"], label=case["label"])
    if case["expected"] == "refused":
        with pytest.raises(ValueError, match="label"):
            reward(sample)
    else:
        assert reward(sample) == case["expected"]


@pytest.mark.parametrize(
    "label",
    [
        "2x",
        "2 million",
        "5k",
        r"2\sqrt{3}",
        "2^3",
        "3 or 4",
        "1/2/2024",
        "3+4=7, so 14",
        "1e9999",
        *("2 Million", "2 M", "2bn", "2 thirds", "2⅓", "sqrt 2", "minus 2", "1 and a half", "10⁴"),
        True,
    ],
)
def test_gsm8k_refuses_a_label_that_is_more_than_a_number(label):
    with pytest.raises(ValueError, match="label"):
        gsm8k(Sample(response="2", label=label))


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("So 5 + 7 = 12.\n#### 1,234", "Work 9 things.\n#### 1234", 1),
        ("#### 18\nThat took 3 steps.", 18, 1),
        ("#### 1. Add them\nThe total is 18.", 18, 1),
        ("#### Answer\nIt is **18**.", "18", 1),
        ("She earns $1,234.50.", 1234.5, 1),
        ("It is 18.00 dollars", 18, 1),
        (r"\boxed{\$1{,}200} after 3 days", "1,200", 1),
        (r"\boxed{\text{about } 72} in 2 boxes", 72, 1),
        (r"\boxed{\frac{1}{2}}", ".5", 1),
        ("A loss: -$5", -5, 1),
        ("\N{MINUS SIGN}5", "-5", 1),
        ("20-5", 5, 1),
        ("Take 1,2,3", 3, 1),
        ("0.00001", 1e-5, 1),
        ("0", 0, 1),
        ("It is 1e5.", 100000, 1),
        (r"\boxed{1.5 \times 10^{3}}", 1500, 1),
        (r"\boxed{-2\frac12}", -2.5, 1),
        ("2 1/2 cups", "2.5 cups", 1),
        ("It costs 1 000 euros", 1000, 1),
        (r"\boxed{1\,000}", 1000, 1),
        (r"\boxed{3 \times 4 = 12}", 12, 1),
        (r"\boxed{45^\circ}", "45°", 1),
        (r"\boxed{\textbf{50}\%}", "50%", 1),
        ("The area is 18 m^2.", "18 m²", 1),
        ("It pays $15/hour.", "$15", 1),
        ("#### 1st day\n3+4=7, so 14", 14, 1),
        ("\\boxed{5}\n#### 6", 6, 1),
        (r"\boxed{7}. I used \boxed{} as asked, in 2 steps", 7, 1),
        ("<answer>18</answer>", ["18"], 1),
        (r"\boxed{2\sqrt{3}}", 3, 0),
        (r"\boxed{2\sqrt{3}}", 2, 0),
        (r"\boxed{\frac{\pi}{3}}", 3, 0),
        (r"\boxed{3\pi}", 3, 0),
        (r"\boxed{17 \text{ or } 18}", 18, 0),
        ("It is 2^10", 10, 0),
        ("At 12:30", 30, 0),
        ("1/0", 0, 0),
        *((text, -5, 1) for text in (r"\boxed{-\,5}", r"\boxed{- 5}", "It is \N{EN DASH}5")),
        ("Therefore:\n- 3/4 of the cake is left", 0.75, 1),
        *(
            (rf"\boxed{{{text}}}", 2, 1)
            for text in ("2g", "2 (dollars)", r"\approx 2", "{2}", "x=2")
        ),
        *(
            (rf"\boxed{{{text}}}", 2, 0)
            for text in (r"\ln 2", "2n", "n+2", "2/x", "2!", "x>2", "2 million", "x=3 or x=2")
        ),
        ("5", -5, 0),
        ("18, or perhaps 19", 18, 0),
        ("180", 18, 0),
        ("I don't know.", 0, 0),
        ("", 0, 0),
        pytest.param("9" * 5000, 9, 0, id="endless"),
    ],
)
def test_gsm8k_finds_the_final_number(response, label, expected):
    assert gsm8k(Sample(response=response, label=label)) == expected


def test_gsm8k_reads_every_answer_of_the_real_data(gsm8k_data):
    for line in (gsm8k_data / "train.jsonl").read_text().split("\n")[:-1]:
        answer = json.loads(line)["answer"]
        number = int(answer.split("####")[1].replace(",", ""))
        assert gsm8k(Sample(response=f"It is {number}.", label=answer)) == 1
        assert gsm8k(Sample(response=answer, label=number + 1)) == 0


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"So \boxed{0.5}.", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", 1),
        (r"\boxed{\{3, 1\}}", r"First 7, hence $\boxed{\{1,3\}}$.", 1),
        ("The answer is 1234", "Work 9 things.\n#### 1,234", 1),
        ("The answer is -3", -3, 1),
        (r"\boxed{1e-5}", "0.00001", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{10^{-7}}", 1e-7, 1),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", 1),
        (r"\boxed{10\%}", "0.1", 1),
        (r"So we get 2\sqrt{3}.", r"\sqrt{12}", 1),
        (r"**Answer:** \frac{\pi}{3} radians", r"\frac{\pi}{3}", 1),
        ("The answer is (1, 2).", "(1,2)", 1),
        ("<answer>x^2 + 1</answer>", "1+x^2", 1),
        ("#### Step 1: Add\n2+3=5\n#### Step 2: Double\nThe result is 10.", 10, 1),
        ("**Answer:** The area of triangle $ABC$ is $24$.", 24, 1),
        ("Answer: $2$ and $3$", "2,3", 1),
        ("Answer: $2$ or $3$", 2, 0),
        ("Answer: 5\n\nI hope the answer is helpful!", 5, 1),
        (r"Answer: 5 \text{ square units}", 5, 1),
        *(
            (f"It is 18{rest}", 18, 1)
            for rest in (" a day.", " km/h.", " logs.", "°C", "!", " m^2")
        ),
        (r"\boxed{2e - 1}", "2e-1", 1),
        (r"\boxed{\lfloor 10^{200}\pi\rfloor}", r"\lfloor 10^{200}\pi\rfloor", 1),
        ("Answer: 2x + 1", "2", 0),
        ("It is 1e5.", 5, 0),
        ("The answer is:\n$$\n\\frac{1}{2}\n$$", "0.5", 1),
        ("The answer is 1,234 apples.", 1234, 1),
        ("So it is 5 + 7 = 12.", 12, 1),
        ("The total is 18.\nI hope that helps!", 18, 1),
        ("Answer: Yes", "Yes", 1),
        (r"So we get 2\sqrt{3}.", "2", 0),
        (r"\boxed{0.0000002}", "0", 0),
        (r"\boxed{(1, 0.0000002)}", "(1, 0.0000001)", 0),
        (r"\boxed{0.00012}", "0.0001204", 0),
        ("No idea", 3, 0),
    ],
)
def test_math_compares_meanings(response, label, expected):
    assert math(Sample(response=response, label=label)) == expected


@pytest.mark.parametrize(("reward", "label"), [(gsm8k, None), (math, None), (gsm8k, "Paris")])
def test_an_unusable_label_is_an_error_and_not_a_zero(reward, label):
    with pytest.raises(ValueError, match=r"data\.answer_key"):
        reward(Sample(response="1", label=label))


def test_only_starting_an_actor_imports_torch():
    modules = "hpc_rl.lm.family, hpc_rl.lm.rollout.actor, hpc_rl.lm.rewards.process"
    check = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
