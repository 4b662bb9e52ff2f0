from types import SimpleNamespace

from npgpt.engine.constraint_budget import ConstraintBudget


def state_of(constraint):
    return SimpleNamespace(request=SimpleNamespace(constraint=constraint), generated=0)


def budget_after(state, seconds):
    budget = ConstraintBudget(iter([0, seconds]).__next__)
    with budget.charging(state):
        state.generated += 1
    return budget


def steps_waited(budget, state, others):
    """Each step takes the model 0.1 s."""
    for steps in range(100):
        budget.begin_step([state, *others])
        if budget.book(state):
            return steps
        assert all(map(budget.book, others))
        budget.pay(0.1)
    return None


def test_a_constraint_waits_twice_its_own_time_but_only_beside_others():
    slow = state_of("slow")
    waits = [steps_waited(budget_after(slow, 1.02), slow, others) for others in ([], [state_of(None)], [state_of("a")])]
    assert waits == [0, 20, 20]


def test_a_new_request_does_not_clear_the_debt():
    assert steps_waited(budget_after(state_of("slow"), 1.02), state_of("next"), [state_of(None)]) == 20


def test_slow_choices_take_turns():
    choices = [state_of("slow") for _ in range(3)]
    budget = budget_after(choices[0], 1)
    budget.begin_step(choices)
    assert list(map(budget.book, choices)) == [True, False, False]
