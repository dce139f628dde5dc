import threading
import time
from operator import neg

import pytest

from tests.support import wait_until


def read_last_frame(capsys):
    return capsys.readouterr().err.rpartition("\r")[2]


@pytest.mark.parametrize(
    ("run_tasks", "expected", "title"),
    [
        (lambda client, **options: client.map(neg, [1, 2, 3], **options), [-1, -2, -3], "neg"),
        (lambda client, **options: client.starmap(neg, [[1], [2], [3]], **options), [-1, -2, -3], "neg"),
        (lambda client, **options: list(client.imap(neg, iter([1, 2, 3]), **options)), [-1, -2, -3], "neg"),
        (
            lambda client, **options: client.get(
                {"a": 1, "b": (neg, "a"), "c": (neg, "b"), "d": (neg, "c")}, ["d"], **options
            ),
            {"d": -1},
            "graph",
        ),
    ],
)
def test_a_bar_is_drawn_only_with_progress(client, capsys, run_tasks, expected, title):
    assert run_tasks(client) == expected
    assert capsys.readouterr() == ("", "")
    assert run_tasks(client, progress=True) == expected
    frame = read_last_frame(capsys)
    assert frame.startswith(f"{title}: 100%")
    assert " 3/3 " in frame


def test_tasks_count_as_they_finish_in_any_order(client, capsys, tmp_path):
    def wait_for_file(path):
        while not path.exists():
            time.sleep(0.01)

    paths = [tmp_path / "go", *[tmp_path] * 4]
    map_thread = threading.Thread(target=lambda: client.map(wait_for_file, paths, progress=True))
    map_thread.start()
    try:
        wait_until(lambda: " 4/5 " in capsys.readouterr().err)
    finally:
        paths[0].touch()
        map_thread.join()


def test_a_failure_closes_the_bar_below_its_total(client, capsys):
    with pytest.raises(TypeError):
        client.map(time.sleep, ["bad", 100, 100], progress=True)
    assert " 3/3 " not in read_last_frame(capsys)
    assert "scaler-progress" not in [thread.name for thread in threading.enumerate()]


def test_reprs_show_type_and_state(client):
    gpu = client.options(tags=["gpu"], retries=2)
    assert repr(client) == f"<Client of {client.address}: 2 workers, 0 unfinished tasks>"
    assert repr(gpu) == f"{client!r}.options(tags=['gpu'], retries=2)"
    assert repr(gpu.executor()) == f"<ScalerExecutor of {gpu!r}>"
    assert "unfinished" in repr(gpu.submit(abs, 1))
    failed = client.submit(divmod, 1, 0)
    failed.exception()
    assert "failed with 'ZeroDivisionError" in repr(failed)
    assert "table" in repr(client.send_object([], name="table"))
