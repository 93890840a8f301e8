import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from fairdraw.stats.neighbours import nearest, precision_and_recall


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 5))
def test_nearest_rows_are_those_of_a_tree(size, blocks, count):
    rng = np.random.default_rng(size)
    rows, queries = 1e6 + rng.normal(size=(size, 3)), 1e6 + rng.normal(size=(7, 3))
    gaps, places = nearest(queries, np.array_split(rows, min(blocks, size)), count)
    wanted = KDTree(rows).query(queries, [*range(1, min(count, size) + 1)])
    np.testing.assert_allclose(gaps, wanted[0], atol=1e-6)
    assert (places == wanted[1]).all()


def test_a_lost_mode_costs_recall_and_a_false_one_precision():
    rng = np.random.default_rng(0)
    one, both = rng.normal(size=(400, 2)), rng.normal(size=(400, 2)) + [[0], [50]] * 200
    precision, recall = precision_and_recall(one, both)
    assert precision.estimate > 0.9
    assert abs(recall.estimate - 0.5) < 4 * recall.se
    assert [x.estimate for x in precision_and_recall(both, one)] == [
        recall.estimate,
        precision.estimate,
    ]


def test_the_standard_error_is_about_the_spread_of_repeats():
    rng = np.random.default_rng(0)
    found = [precision_and_recall(*rng.normal(size=(2, 100, 20)))[0] for _ in range(60)]
    spread, stated = np.std([x.estimate for x in found]), np.mean([x.se for x in found])
    assert 0.65 < stated / spread < 1.5
