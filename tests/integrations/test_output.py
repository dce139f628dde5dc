import logging
import sys
import threading
import time
from pathlib import Path

import pytest

from scaler import Client
from tests.support import wait_until


@pytest.fixture
def streaming_client(isolated_cluster_address):
    with Client(isolated_cluster_address, stream_output=True) as client:
        yield client


def test_prints_arrive_before_the_result(streaming_client, capsys):
    def write_output():
        print("héllo")
        print("careful", file=sys.stderr)
        sys.stdout.buffer.write(b"bytes\n")
        print("€" * 100_000, end="")

    streaming_client.submit(write_output).result()
    assert capsys.readouterr() == ("héllo\nbytes\n" + "€" * 100_000, "careful\n")


def test_prints_arrive_while_the_task_runs(streaming_client, capsys):
    future = streaming_client.submit(lambda: (print("started"), time.sleep(100)))
    assert "started" in wait_until(lambda: capsys.readouterr().out)
    assert not future.done()


def test_nested_tasks_print_to_the_same_client(streaming_client, capsys):
    streaming_client.submit(
        lambda: Client().submit(lambda: Client().submit(print, "grandchild").result()).result()
    ).result()
    assert capsys.readouterr().out == "grandchild\n"


def test_a_client_without_stream_output_receives_no_output(streaming_client, isolated_cluster_address, capsys):
    streaming_client.submit(print, "asked").result()
    with Client(isolated_cluster_address) as other:
        other.submit(print, "did not ask").result()
    streaming_client.clear()
    streaming_client.submit(print, "asked again").result()
    assert capsys.readouterr().out == "asked\nasked again\n"


def test_each_client_receives_only_its_own_tasks_output(streaming_client, project, capsys, tmp_path):
    def leak_thread_and_log_handler(directory):
        def print_on_signal_file():
            while not (directory / "signal").exists():
                time.sleep(0.01)
            print("from the thread")
            (directory / "printed").touch()

        logging.getLogger("shared").addHandler(logging.StreamHandler(sys.stdout))
        threading.Thread(target=print_on_signal_file).start()

    streaming_client.submit(leak_thread_and_log_handler, Path(tmp_path)).result()
    assert project.run(f"""
        import logging, pathlib, time

        def task(directory):
            (directory / "signal").touch()
            while not (directory / "printed").exists():
                time.sleep(0.01)
            logging.getLogger("shared").warning("theirs")

        Client(stream_output=True).submit(task, pathlib.Path({str(tmp_path)!r})).result()
    """) == ["theirs"]
    streaming_client.submit(print, "ours").result()
    assert capsys.readouterr().out == "from the thread\nours\n"


def test_closing_or_replacing_stdout_does_not_affect_the_next_task(streaming_client, capsys):
    streaming_client.submit(lambda: (sys.stdout.close(), setattr(sys, "stdout", None))).result()
    streaming_client.submit(print, "still here").result()
    assert capsys.readouterr().out == "still here\n"
