import pytest


@pytest.fixture
def _no_charts(monkeypatch):
    """They take most of a report's time."""
    monkeypatch.setattr("ovbench.report.write.charts_for", lambda _: ())
