"""The time of the captures to come."""

from eagle3_mla.data.providers.window_clock import WindowClock


def test_the_captures_to_come_are_priced_by_the_steps_of_their_windows():
    now = [0]
    clock = WindowClock([10, 20, 30, 35], lambda: now[0])
    assert [clock.number_at(step) for step in (0, 9, 10, 34)] == [1, 1, 2, 4]
    with clock.capturing(0, is_whole=True):
        now[0] += 100
        assert clock.seconds_left() is None
    assert clock.seconds_left() == 250
    with clock.capturing(10, is_whole=True):
        now[0] += 40
        assert clock.seconds_left() == 210
        now[0] += 160  # it is late, and the later windows take no less for that
        assert clock.seconds_left() == 150
    assert clock.seconds_left() == 15 * 15
    clock.captured(30, None)
    assert clock.seconds_left() == 0


def test_a_window_that_was_on_the_disk_says_nothing_of_the_others():
    clock = WindowClock([10, 20, 30])
    with clock.capturing(13, is_whole=False):
        pass
    assert clock.seconds_left() is None
