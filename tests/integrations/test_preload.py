import os
import subprocess
import sys
from functools import cache

import pytest

from scaler import Client, ConfigurationError, SchedulerClusterCombo
from tests.support import get_free_address, run_scaler, run_scheduler_command


def test_each_process_is_set_up_once_also_after_a_crash():
    def set_up():
        os.environ["SET_UP"] = os.environ.get("SET_UP", "") + "x"

    with SchedulerClusterCombo(2, preload=set_up) as cluster, Client(cluster.get_address()) as client:
        assert set(client.map(os.getenv, ["SET_UP"] * 50)) == {"x"}
        assert client.submit(os._exit, 1).exception()
        assert set(client.map(os.getenv, ["SET_UP"] * 50)) == {"x"}


def test_the_command_line_names_a_function_with_its_arguments(tmp_path):
    (tmp_path / "hooks.py").write_text("import os\ndef set_up(a, b): os.environ['SET_UP'] = f'{a} {b}'")
    with (
        run_scheduler_command() as address,
        run_scaler("worker", address, "--workers", 1, "--preload", "hooks:set_up(1, b='two')", cwd=tmp_path),
        Client(address) as client,
    ):
        assert client.submit(os.getenv, "SET_UP").result() == "1 two"


def test_tasks_see_globals_that_the_hook_set_in_a_local_module(project):
    model = "state = None\ndef load():\n    global state; state = 'loaded'\ndef read(): return state, 1"
    project.write({"app/__init__.py": "", "app/model.py": model, "app/tasks.py": "def number(): return 1"})
    assert project.run("""
        import importlib, pathlib, app.model, app.tasks

        def task():
            from app import model, tasks
            return *model.read(), tasks.number()

        def edit(module):
            path = pathlib.Path(module.__file__)
            path.write_text(path.read_text().replace("1", "2"))
            importlib.reload(module)

        with SchedulerClusterCombo(1, preload="app.model:load") as cluster, Client(cluster.get_address()) as client:
            print(*client.submit(task).result())
            edit(app.tasks)
            print(*client.submit(task).result())
            edit(app.model)
            print(*client.submit(task).result())
    """) == ["loaded 1 1", "loaded 1 2", "None 2 2"]


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        ("no_such_module", "No module named 'no_such_module'"),
        ("os:_exit(3)", "exited with status 3"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        ("setup.py", "MODULE:FUNCTION"),
        ("os:getenv(name)", "MODULE:FUNCTION"),
    ],
)
def test_a_broken_hook_stops_the_cluster_from_starting(hook, reason):
    with pytest.raises(ConfigurationError, match=reason):
        SchedulerClusterCombo(1, preload=hook)


def test_a_broken_hook_ends_the_worker_without_a_traceback():
    command = [sys.executable, "-m", "scaler", "worker", get_free_address(), "--preload", "os:no_such_function"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode != 0
    assert "no_such_function" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_hook_may_use_a_cached_function_that_no_worker_can_import():
    @cache
    def set_up():
        os.environ["REGION"] = "emea"

    with SchedulerClusterCombo(n_workers=1, preload=set_up) as cluster, Client(cluster.get_address()) as client:
        assert client.submit(os.getenv, "REGION").result() == "emea"


def test_tasks_see_script_globals_set_by_the_hook_until_the_client_changes_them(project):
    project.write({"tables.py": "CACHE = {}\nRATE = 1"})
    assert project.run("""
        import tables
        from tables import CACHE

        model = None

        def load():
            global model
            model = "loaded"
            tables.CACHE["curve"] = 5

        def read():
            return model, CACHE, tables.CACHE is CACHE, tables.RATE

        def overwrite():
            global model
            model = tables.RATE = "overwritten"

        with SchedulerClusterCombo(1, preload=load) as cluster:
            with Client(cluster.get_address()) as client:
                print(*client.submit(read).result())
                client.submit(overwrite).result()
            with Client(cluster.get_address()) as client:
                print(*client.submit(read).result())
                model, tables.RATE = "the client's", 2
                print(*client.submit(read).result())
    """) == ["loaded {'curve': 5} True 1", "loaded {'curve': 5} True 1", "the client's {'curve': 5} True 2"]
