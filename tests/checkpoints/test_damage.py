import random

import pytest

from tests.checkpoints.targets import TARGETS, make_target, mutated


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a damaged scale makes activations overflow
@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_file_works_or_raises_our_error(tmp_path, name):
    target, generator = make_target(name, tmp_path), random.Random(name)
    assert target.works(target.seed)
    outcomes = [target.works(mutated(target.seed, generator)) for _ in range(60)]
    assert not all(outcomes)
