"""What reaches the terminal: escaped messages, sizes and progress."""

import io
import itertools
import re
import time

import pytest
from rich.console import Console

from eagle3_mla import console
from eagle3_mla.console import printable
from eagle3_mla.errors import install_hint

TIMESTAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "


def test_control_characters_are_written_as_escapes():
    assert printable("a\x1b[2J\r\n\t\x00\x9b\u202e\udc80") == r"a\x1b[2J\r\n\t\x00\x9b\u202e\udc80"
    assert printable("a\r\n\tb\x07", multiline=True) == "a\\r\n\tb\\x07"


def test_ordinary_text_in_any_script_is_left_alone():
    text = "你好\u3000世界 👩\u200d💻 می\u200cخواهم 10\u00a0km C:\\new [red]"
    assert printable(text) == text


@pytest.mark.parametrize("write", [console.say, console.warn, console.print_error])
def test_messages_keep_their_lines_and_cannot_drive_the_terminal(write, capsys):
    write("first \x1b]0;title\x07\n[bold]second")
    assert "".join(capsys.readouterr()).endswith("first \\x1b]0;title\\x07\n[bold]second\n")


def test_sizes_are_in_powers_of_1000():
    assert [console.human_bytes(n) for n in (512, 1500, 2.04e9)] == ["512 bytes", "1.5 kB", "2.0 GB"]


def screen(monkeypatch, **options):
    """What is printed, under a clock that the test sets."""
    clock, file = [0], io.StringIO()
    monkeypatch.setattr(console, "_output", Console(file=file, get_time=lambda: clock[0], **options))
    return clock, file


def test_a_log_gets_a_line_now_and_then_with_the_rate_of_this_run(monkeypatch):
    clock, file = screen(monkeypatch, force_terminal=False)
    with console.progress("Training", 1000, "steps", done=500) as bar:
        for clock[0] in (100, 110, 200):
            bar.advance(50, "loss 2")
    with console.progress("Counting", None, "rows") as bar:
        clock[0] += 40
        bar.advance(2000)
    assert [re.fullmatch(TIMESTAMP + "(.*)", line)[1] for line in file.getvalue().splitlines()] == [
        "Training: 55%, loss 2",
        "Training: 65%, 1.00 steps/s, 0:05:50 left, loss 2",
        "Counting: 2,000 rows",
    ]


@pytest.mark.parametrize(
    "advances",
    [
        [(300 + 2 * step, 1) for step in range(1000)],  # it compiles first
        [(60 * batch + row / 1000, 1) for batch in range(1, 11) for row in range(100)],  # batches end at once
        [(0.1, 1), (0.2, 1), *((30 * step, 1) for step in range(1, 99))],  # two were stored already
    ],
)
def test_no_estimate_of_the_time_left_is_wild(monkeypatch, advances):
    clock, _ = screen(monkeypatch, force_terminal=False)
    end = advances[-1][0]
    ratios = []
    with console.progress("Work", len(advances), "rows") as bar:
        for (clock[0], amount), (following, _) in itertools.pairwise(advances):
            bar.advance(amount)
            if following - clock[0] > 1 and (left := bar.seconds_left()) is not None:
                ratios.append(left / (end - clock[0]))
    assert len(ratios) > 5 and 0.6 < min(ratios) <= max(ratios) < 1.2


def test_a_pause_is_no_part_of_the_rate_and_those_to_come_are_added(monkeypatch):
    clock, _ = screen(monkeypatch, force_terminal=False)
    with console.progress("Training", 10, "steps") as bar:
        for _ in range(2):
            with bar.paused():
                clock[0] += 1000
            clock[0] += 10
            bar.advance()
        assert bar.seconds_left() == 80
        bar.pauses_left = lambda: 8000
        assert bar.seconds_left() == 8080
        bar.pauses_left = lambda: None
        assert bar.seconds_left() is None


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_log_gets_timestamps(monkeypatch, is_terminal):
    _, file = screen(monkeypatch, force_terminal=is_terminal)
    with console.timestamps():
        console.say("first\nsecond")
    console.say("third")
    assert re.fullmatch(("" if is_terminal else TIMESTAMP) + "first\nsecond\nthird\n", file.getvalue())


@pytest.mark.parametrize("rank", [0, 1])
def test_a_terminal_gets_one_bar_for_all_ranks(monkeypatch, rank):
    monkeypatch.setattr(console, "is_main_process", lambda: rank == 0)
    monkeypatch.setenv("TERM", "xterm")
    clock, file = screen(monkeypatch, force_terminal=True, width=100)
    with console.progress("Capture", 100, "tokens") as bar:
        for clock[0], amount in ((20, 10), (50, 15)):
            bar.advance(amount, "[note]")
    shown = [part in file.getvalue() for part in ("25%, 0.50 tokens/s", "0:02:30", "[note]")]
    assert shown == [rank == 0] * 3


def test_a_terminal_shows_a_bar_inside_another(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    _, file = screen(monkeypatch, force_terminal=True, width=100)
    with console.progress("Training", 10, "steps"), console.progress("Capture", 10, "tokens"):
        deadline = time.monotonic() + 10
        while "Capture" not in file.getvalue() and time.monotonic() < deadline:  # a thread redraws the bars
            time.sleep(0.01)
    assert "Training" in file.getvalue() and "Capture" in file.getvalue()


def test_the_hint_for_flash_attn_builds_against_the_installed_torch():
    assert install_hint("flash").endswith("pip install --no-build-isolation -e '.[flash]'")
    assert install_hint("kimi").endswith("pip install -e '.[kimi]'")
