import os

import pytest

from scaler.serialization.sources import find_imports

SHOW_WHAT_IS_SENT = "from scaler.serialization.sources import SOURCE_COLLECTOR as c; print(*c.get_sources())"


def test_functions_classes_and_late_imports_of_a_package_reach_the_worker(project):
    project.write(
        {
            "shop/__init__.py": "from .goods import Item, SoldOut",
            "shop/goods.py": """
                from dataclasses import dataclass

                class SoldOut(Exception): pass

                @dataclass
                class Item:
                    price: int

                    def taxed(self):
                        from .rules.tax import RATE
                        return Item(self.price * RATE)

                def buy(item):
                    raise SoldOut(item)
            """,
            "shop/rules/tax.py": "import rates\nRATE = rates.STANDARD",  # a directory with no __init__.py
            "rates.py": "STANDARD = 2",
            "late.py": "WORD = 'late'",
            "later.py": "WORD = 'later'",
            "by_name.py": "WORD = 'by name'",
        }
    )
    assert project.run("""
        import importlib, shop, sys

        def late():
            import late
            return late.WORD

        def later():
            from later import WORD
            return WORD

        with Client() as client:
            print(client.submit(shop.Item.taxed, shop.Item(3)).result() == shop.Item(6))
            # It came with the task, and not from its path, which this worker happens to see too.
            print(client.submit(lambda: type(sys.modules["shop.rules.tax"].__loader__).__module__).result())
            print(type(client.submit(shop.goods.buy, shop.Item(1)).exception()) is shop.SoldOut)
            print(client.submit(late).result())
            print(*client.map(lambda function: function(), [later]))
            print(client.submit(lambda: importlib.import_module("by_name").WORD).result())
            print({"late", "later", "rates"} & set(sys.modules))
    """) == ["True", "scaler.serialization.importer", "True", "late", "later", "by name", "set()"]


@pytest.mark.parametrize("client", ["Client()", "Client(SchedulerClusterCombo(1).get_address())"])
def test_edits_reach_the_worker(project, client):
    project.write({"loaded.py": "def number(): return 1", "late.py": "NUMBER = 1"})
    assert project.run(f"""
        import importlib, loaded, pathlib

        def late():
            import late
            return late.NUMBER

        with {client} as client:
            def show():
                print(client.submit(loaded.number).result(), client.submit(late).result())

            show()
            pathlib.Path("loaded.py").write_text("def number(): return 2")
            show()  # the program itself still runs the old text
            importlib.reload(loaded)
            show()
            pathlib.Path("late.py").write_text("NUMBER = 2")
            show()
    """) == ["1 1", "1 1", "2 1", "2 2"]


def test_two_clients_keep_their_own_versions_on_one_worker(make_project):
    script = """
        import sys, model, scaler

        with scaler.Client() as client:
            for line in sys.stdin:
                print(*client.submit(model.count, model.Box()).result(), flush=True)
    """
    model = """
        calls = []

        class Box: pass

        def count(box):
            import model
            calls.append(1)
            return {name!r}, len(calls), isinstance(box, model.Box)
    """
    projects = [make_project().write({"script.py": script, "model.py": model.format(name=name)}) for name in "ab"]

    def request_result(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    with projects[0].start("script.py") as first, projects[1].start("script.py") as second:
        results = [request_result(process) for process in (first, second, first, second)]
    assert results == ["a 1 True", "b 1 True", "a 2 True", "b 2 True"]
    assert make_project().run("print(type(Client().submit(exec, 'import model').exception()).__name__)") == [
        "ModuleNotFoundError"
    ]


def test_importing_more_does_not_load_earlier_modules_again(project):
    project.write({"first.py": "calls = []\ndef count(): calls.append(1); return len(calls)", "second.py": "x = 5"})
    assert project.run("""
        import first
        with Client() as client:
            print(client.submit(first.count).result())
            import second
            print(client.submit(lambda: (first.count(), second.x)).result())
            client.clear()
            print(client.submit(first.count).result())
    """) == ["1", "(2, 5)", "3"]


def test_nested_tasks_get_their_parents_modules(project):
    project.write(
        {
            "tree.py": """
                from scaler import Client

                def depth(levels):
                    import leaf
                    return 1 + Client().submit(depth, levels - 1).result() if levels else leaf.DEPTH
            """,
            "leaf.py": "DEPTH = 10",
        }
    )
    assert project.run("import tree; print(Client().submit(tree.depth, 2).result())") == ["12"]


def test_local_modules_are_sent_under_python_m_and_python_c(project):
    project.write(
        {
            "app/__init__.py": "",
            "app/parts.py": "def answer(): return 42",
            "app/__main__.py": """
                import scaler

                def task():
                    from . import parts
                    return parts.answer()

                print(scaler.Client().submit(task).result())
            """,
        }
    )
    assert project.run_python("-m", "app") == ["42"]
    assert project.run_python(
        "-c", "import app.parts as p, scaler; print(scaler.Client().submit(p.answer).result())"
    ) == ["42"]


def test_only_imported_source_in_the_scripts_directory_is_sent(project):
    project.write(
        {
            "used/__init__.py": "import json, installed\ndef later():\n    import fast.core",
            "used/passwords.py": "",
            "used/table.csv": "",
            "fast/__init__.py": "",
            "fast/core.abi3.so": "",
            "unrelated.py": "",
            ".env": "",
            "venv/lib/site-packages/installed.py": "",
        }
    )
    script = (
        f"import os, sys; sys.path.append(os.path.abspath('venv/lib/site-packages')); import used; {SHOW_WHAT_IS_SENT}"
    )
    assert project.run(script) == ["fast fast.core used"]


def test_directories_are_not_traversed(project):
    project.write({"used.py": "", "data/deep/file.txt": ""})
    assert project.run(f"""
        import sys, used
        sys.addaudithook(lambda event, details: event in ("os.listdir", "os.scandir") and "data" in str(details[0])
            and "site-packages" not in str(details[0]) and print("listed", details))
        {SHOW_WHAT_IS_SENT}
    """) == ["used"]


def test_a_missing_package_is_named_with_the_host_that_lacks_it(project):
    project.write({"venv/site-packages/only_here.py": "def function(): pass"})
    lines = project.run("""
        import sys; sys.path.append("venv/site-packages")
        import only_here
        with Client() as client:
            error = client.submit(only_here.function).exception()
            print(type(error).__name__, error.name, error)
            print(client.submit(lambda: Client().submit(exec, "import only_here").result()).exception())
    """)
    message = f"No module named 'only_here' on the worker host {os.uname().nodename!r}"
    assert lines[0].startswith(f"ModuleNotFoundError only_here {message}")
    assert lines[1].count("on the worker host") == 1


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import a, b.c as d  # import e", {"a", "b.c"}),
        ("from a import (\n  b,  # (c)\n  d as e,\n)", {"a", "a.b", "a.d"}),
        ("from a import b, \\\n  c", {"a", "a.b", "a.c"}),
        ("if x: import a; from . import b", {"a", "top.sub", "top.sub.b"}),
        ("from ..other import *", {"top.other"}),
        ("importlib.import_module('.a', __package__)", {"top.sub.a"}),
        ("important = 'we import nothing'", set()),
    ],
)
def test_imports_are_found_in_text(text, names):
    assert set(find_imports(text, "top.sub")) == names


def test_files_from_windows_and_names_that_only_look_like_imports(project):
    project.write({"first.py": "", "second.py": ""})
    project.write({"plugins.py": 'def load(package): return __import__("importlib").import_module(".core", package)'})
    (project.directory / "windows.py").write_bytes(b"\xef\xbb\xbfimport first\r\nimport os, \\\r\n    second\r\n")
    script = """
        import plugins

        def work():
            import windows
            return __import__("os").path.splitext("a.csv")[1] == ".csv"

        with Client() as client:
            print(client.submit(work).result())
    """
    assert project.run(script) == ["True"]
