import re
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "ppo.py"


def test_agent_learns_to_balance_the_pole(python):
    before, after = map(int, re.findall(r"(\d+)%", python(EXAMPLE.read_text())))
    assert before == 0 and after >= 95
