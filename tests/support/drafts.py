from npgpt.engine.drafts import costs, model


def draft_eagerly(monkeypatch):
    """Every guess is drafted, however unlikely."""
    monkeypatch.setattr(costs.Costs, "row_cost", 0)
    monkeypatch.setattr(model.NetworkDrafter, "_step_cost", lambda *_: costs.Estimate(0, weight=1, memory=2))
