import numpy as np

from mountaincar_ppo.inhouse.normalization import COUNT, create_statistics, update_statistics


def test_running_statistics_match_numpy():
    samples = np.random.default_rng(0).normal([3, -50], [0.01, 20], (3000, 2))
    statistics = create_statistics(2)
    statistics[COUNT] = 0  # Remove the weight of the initial values, so that the result is exact.
    for batch in np.split(samples, 100):
        update_statistics(statistics, batch)
    np.testing.assert_allclose(statistics, [samples.mean(0), samples.var(0), [3000, 3000]])
