import pytest

from robustbench_lm.study.progress import seconds_left


@pytest.mark.parametrize(
    ("done", "now", "left"),
    [(1, 100, 800), (1, 160, 740), (1, 200, 700), (1, 300, 1050), (8, 105, 7.5), (8, 500, 0)],
)
def test_the_time_left_counts_down_until_a_result_is_overdue(done, now, left):
    assert seconds_left(done, 9, now, advanced_at=100) == pytest.approx(left)
