"""What reaches the terminal: escaped messages, sizes and progress."""

import pytest

from eagle3_mla import console
from eagle3_mla.console import printable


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
