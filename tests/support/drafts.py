from npgpt.engine.drafts import costs, model


def draft_eagerly(monkeypatch):
    """Every guess is drafted, however unlikely."""
    monkeypatch.setattr(costs.Costs, "row_cost", 0)
    monkeypatch.setattr(model, "Estimate", lambda *_, **__: costs.Estimate(0, weight=1e99, memory=2))
