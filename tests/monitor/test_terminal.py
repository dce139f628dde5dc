import pytest
from rich.console import Console

from scaler.monitor.terminal import render_screen
from scaler.monitor.text import format_status

CONTROL_SEQUENCES = "\x1b[2J[bold]x[/bold]\n"


def render_lines(status, width=100, height=50):
    console = Console(width=width, force_terminal=False, no_color=True)
    with console.capture() as capture:
        console.print(render_screen("tcp://host:1", status, 12, height))
    return capture.get().splitlines()


def test_control_sequences_and_markup_in_user_text_are_escaped(fake_cluster):
    fake_cluster.add_worker(id=CONTROL_SEQUENCES)
    fake_cluster.fail(fake_cluster.submit(name=CONTROL_SEQUENCES), message=CONTROL_SEQUENCES)
    for text in format_status(fake_cluster.get_status()), "\n".join(render_lines(fake_cluster.get_status())):
        assert "\x1b" not in text
        assert r"\x1b[2J[bold]x[/bold]\n" in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60)])
def test_large_cluster_fits_the_screen_and_shows_its_errors(fake_cluster, width, height):
    for index in range(100):
        fake_cluster.add_group(10)
        fake_cluster.fail(fake_cluster.submit(name=f"function-{index}"), message=f"Error{index}: it failed")
    fake_cluster.disconnect(fake_cluster.add_worker(id="cut-off").group, has_died=False)
    fake_cluster.submit(tags=["gpu"], name="train")
    lines = render_lines(fake_cluster.get_status(), width, height)
    assert len(lines) <= height
    for expected_text in "12 tasks/s", "1,001 in 101 groups", "train", "no worker has the tag", "cut-off", "Error99":
        assert any(expected_text in line for line in lines), expected_text
