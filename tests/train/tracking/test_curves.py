"""What `curves.png` shows."""

import pytest

from eagle3_mla.train.tracking.curves import curves_figure


def evaluation(step, length, temperature):
    return {
        "step": step,
        "temperature": temperature,
        "acceptance_length": length,
        "acceptance_interval": [length - 0.25, length + 0.5],
        "acceptance_by_position": [0.5] * 7,
        "acceptance_position_intervals": [[0.4, 0.7]] * 7,
        "acceptance_by_source": {"a" * 90: length, "b": length},
    }


@pytest.fixture(scope="module")
def figure():
    steps = [{"step": step, "loss": 5.0, "loss_by_ttt_step": [1.0] * 7} for step in range(1, 5)]
    drawn = curves_figure([*steps, evaluation(1, 9, 0), evaluation(2, 2, 0.6), evaluation(4, 3, 0.6)])
    drawn.draw_without_rendering()
    return drawn


def test_only_the_latest_temperature_is_drawn_and_it_is_named(figure):
    length = figure.axes[2]
    assert length.lines[0].get_xydata().tolist() == [[2, 2], [4, 3]]
    assert "chain of 7, at temperature 0.6" in length.get_title()


def test_the_loss_that_the_log_shows_is_one_of_the_curves(figure):
    loss = figure.axes[0]
    assert loss.lines[-1].get_ydata().tolist() == [5] * 4 and loss.get_ylim()[1] > 5
    assert loss.get_legend().get_texts()[-1].get_text() == "total, as logged"


def test_the_acceptance_curves_have_their_intervals(figure):
    (band,) = figure.axes[2].collections
    assert {*map(tuple, band.get_paths()[0].vertices)} == {(2, 1.75), (2, 2.5), (4, 2.75), (4, 3.5)}
    assert len(figure.axes[3].collections) == 7


def test_no_legend_covers_a_panel_or_leaves_the_picture(figure):
    legends = [axes.get_legend().get_window_extent() for axes in figure.axes if axes.get_legend()]
    assert len(legends) == 3
    for legend in legends:
        assert not any(legend.overlaps(axes.get_window_extent()) for axes in figure.axes)
        assert figure.bbox.contains(*legend.p0) and figure.bbox.contains(*legend.p1)
