import random
from itertools import islice

import pytest

from tests.fuzz.parsers import TARGETS, make_target
from tests.fuzz.target import mutated

# The other families' configs are left to scripts/checks/fuzz.py.
FAMILIES = [f"config-{name}" for name in ("gpt2", "gpt_neo", "gpt_neox", "codegen", "falcon_40b", "llama")]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a damaged scale makes activations overflow
@pytest.mark.parametrize("name", [*FAMILIES, *(name for name in TARGETS if not name.startswith("config-"))])
def test_a_damaged_input_works_or_raises_our_error(tmp_path, name):
    target, generator = make_target(name, tmp_path), random.Random(name)
    target.write(target.seed)
    target.use()
    outcomes = (target.works(mutated(target.seed, generator)) for _ in range(60))
    assert not all(list(islice(outcomes, 30))) or not all(outcomes)  # on past 30 only until one is refused
