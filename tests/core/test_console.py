"""What reaches the terminal: escaped messages, sizes and progress."""

import io

import pytest
from rich.console import Console

from eagle3_mla import console
from eagle3_mla.console import printable
from eagle3_mla.errors import install_hint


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
    assert file.getvalue().splitlines() == [
        "Training: 55%, 0.50 steps/s, 0:15:00 left, loss 2",
        "Training: 65%, 0.75 steps/s, 0:07:47 left, loss 2",
        "Counting: 2,000 rows, 50 rows/s",
    ]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_terminal_gets_one_bar_for_all_ranks(monkeypatch, rank):
    monkeypatch.setattr(console, "is_main_process", lambda: rank == 0)
    monkeypatch.setenv("TERM", "xterm")
    clock, file = screen(monkeypatch, force_terminal=True, width=100)
    with console.progress("Capture", 100, "tokens") as bar:
        clock[0] = 50
        bar.advance(25, "[note]")
    shown = [part in file.getvalue() for part in ("25%, 0.50 tokens/s", "0:02:30", "[note]")]
    assert shown == [rank == 0] * 3


def test_the_hint_for_flash_attn_builds_against_the_installed_torch():
    assert install_hint("flash").endswith("pip install --no-build-isolation -e '.[flash]'")
    assert install_hint("kimi").endswith("pip install -e '.[kimi]'")
