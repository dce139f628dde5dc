import pytest

PARFUN_SCRIPT = """
    import os
    import parfun as pf

    @pf.parallel(pf.per_argument(numbers=pf.py_list.by_chunk), pf.py_list.concat, fixed_partition_size=2)
    def compute_squares(numbers, offset):
        return [(number**2 + offset, os.getpid()) for number in numbers]

    @pf.parallel(split=pf.per_argument(rows=pf.py_list.by_chunk), combine_with=pf.py_list.concat)
    def sum_rows(rows):
        return [sum(square for square, _ in compute_squares(row, 0)) for row in rows]

    with pf.set_parallel_backend_context({backend}):
        results = compute_squares(list(range(7)), offset=1)
        print([square for square, _ in results], os.getpid() in [process_id for _, process_id in results])
        print(sum_rows([[1, 2, 3], [4, 5, 6], [7]]) if {is_nested} else [])
"""


@pytest.mark.parametrize(
    ("backend", "nested_sums"),
    [
        ("'scaler_local', n_workers=1", []),  # each level of nesting takes seconds to import parfun
        ("'scaler_remote', scheduler_address=os.environ['SCALER_ADDRESS'], n_workers=2", [14, 77, 49]),
    ],
    ids=["local", "remote"],
)
def test_parfun_runs_on_the_cluster(project, backend, nested_sums):
    script = PARFUN_SCRIPT.format(backend=backend, is_nested=bool(nested_sums))
    lines = [line for line in project.run(script) if not line.startswith("scaler:")]
    assert lines == ["[1, 2, 5, 10, 17, 26, 37] False", str(nested_sums)]


def test_pargraph_runs_on_the_cluster(project):
    assert project.run("""
        from pargraph import GraphEngine, delayed, graph

        @delayed
        def add(left, right):
            return left + right

        @graph
        def triple_number(number):
            return add(add(number, number), number)

        tasks, keys = triple_number.to_graph().to_dict(number=5)
        with Client() as client:
            print(GraphEngine(client).get(tasks, keys), list(client.get(tasks, keys).values()))
    """) == ["[15] [15]"]
