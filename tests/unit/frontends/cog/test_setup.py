from engine.frontends.cog.setup import predictor_settings


def test_variables_win_over_weights_then_settings_then_edited_defaults(monkeypatch):
    async def predict(self, top_k=1, top_p=0.1, temperature=0.1, max_tokens=7, min_p=0.0, topic="mine"): ...

    values = {"model": "a/settings", "top_k": 2, "top_p": 0.2}
    monkeypatch.setenv("SPOUT_TOP_K", "3")
    defaults = {"top_k": 3, "top_p": 0.2, "temperature": 0.1, "max_new_tokens": 7}
    assert predictor_settings(predict, values) == {"model": "a/settings", "defaults": defaults}
    assert predictor_settings(predict, values, "a/weights")["model"] == "a/weights"
    monkeypatch.setenv("SPOUT_MODEL", "a/variable")
    assert predictor_settings(predict, values, "a/weights")["model"] == "a/variable"
