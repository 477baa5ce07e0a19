def assert_same_fit(found, expected):
    """Each tensor is the same to within 0.3% of its norm.

    The fit works in float32. A toy's covariances are nearly singular, so its ridges of 1e-3 turn a rounding
    error of 1e-7 into several times 1e-4. Losing a single pack changes the weights a hundred times as much.
    """
    assert found.keys() == expected.keys()
    errors = {
        name: float((found[name] - weight).norm() / weight.norm().clamp(min=1e-6))
        for name, weight in expected.items()
        if weight.is_floating_point()
    }
    assert all(error < 3e-3 for error in errors.values()), f"The weights differ: {errors}"
