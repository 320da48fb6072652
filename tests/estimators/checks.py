import torch

from qnorm_cuda.methods import norms, score


def assert_same(found, expected, tolerance=1e-4):
    """Two estimates from the same random numbers, up to the model's rounding."""
    assert found.log_value.isfinite().all()
    torch.testing.assert_close(
        found.log_value, expected.log_value, rtol=tolerance, atol=tolerance, check_dtype=False
    )


def assert_unbiased(errors, slack=0.0):
    """Independent errors must average zero, within four standard errors."""
    errors = errors.double().flatten()
    assert abs(errors.mean()) <= 4 * errors.std() / len(errors) ** 0.5 + slack


def repeated(estimator, target, q, device, copies=40, **options):
    """An estimate on many copies of each example, and the exact log Z_q beside it."""
    x, y, exact = (
        target.x.repeat(copies, 1),
        target.y.repeat(copies),
        target.log_z(q).repeat(copies),
    )
    found = estimator(target.model.to(device), x, y, q, eps=target.eps, seed=0, **options)
    return found, exact.to(device)


def as_measured(found):
    """Its log-values, with any that were withheld put back."""
    return found.log_value.fmax(found.diagnostics.get("withheld_log_value", found.log_value))


def score_by(monkeypatch, chains):
    """Every Z_q is then scored by so many chains, or with none by importance sampling."""
    monkeypatch.setattr(score, "chains_for", lambda *given: chains)
    monkeypatch.setattr(norms, "fits_badly", lambda found, passes: found.finders[:, 0] >= 0)
