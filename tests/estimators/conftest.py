import pytest

from deeptlf_kernels.estimators.fitting import committee


@pytest.fixture
def unbalanced(monkeypatch):
    """Networks before the intercept's last move: as in `history_`, and as Ctrl-C leaves them."""
    monkeypatch.setattr(committee, "balanced", lambda fitted, *_: fitted)
